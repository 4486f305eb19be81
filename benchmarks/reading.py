"""Shuffled, collated samples a second beside `datasets` and LitData, and epoch planning.

    python -m benchmarks.reading [--rounds 3] [--workers 2] [--cpu-time]

Needs the `bench` extra. It first builds a store of bits and one of features.

All three map their files. `datasets` is read with one Arrow query a batch, and both it and LitData
collate with `pad_sequence` and `numpy.unpackbits`. Each must first give every sample once, in
batches equal to ours. Planning is timed from making the sampler to listing one rank's batches.
"""

import argparse
import gc
import math
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}

import datasets
import litdata
import numpy as np
import psutil
import torch
from litdata.streaming import Cache as LitDataWriter
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from mm_assets import TokenBudgetSampler, collate, open_cache
from mm_assets.demo.corpus import GRAPHS, write_corpus
from mm_assets.demo.standin import write_standin
from mm_assets_tests.kit.checkpoints import write_idefics3

BATCH_SIZE = 16
PLANNED_SAMPLES = 2_000_000
FEATURE_WIDTH = 2048

# The baselines hold only what a batch needs, in the narrowest types that the store itself uses.
FIELDS = {
    "input_ids": np.int32,
    "labels": np.int32,
    "generated_sequence_mask": np.bool_,
    "generated_flat_mask": np.bool_,
    "generated_image_token_counts": np.int64,
    "image_grid_thw": np.int64,
    "visual_codes_packed": np.uint8,
}


def build_stores(folder):
    """Of four demo corpora. Small patches give pictures as many positions as real ones have."""
    for seed in range(4):
        corpus = write_corpus(folder / f"corpus-{seed}", seed=seed)
        for config in corpus.source.iterdir():
            shards = corpus.overlay / "data" if config.name == GRAPHS else config
            shutil.copytree(shards, folder / "source" / f"{config.name} {seed}")
    tower = {"patch_size": 8, "hidden_size": 16, "num_heads": 1, "depth": 3}
    models = {
        "bits": write_standin(folder / "uniar", vision=tower),
        "features": write_idefics3(folder / "idefics3", scale_factor=1, width=FEATURE_WIDTH),
    }
    for name, model in models.items():
        places = [f"--source={folder / 'source'}", f"--model={model}", f"--store={folder / name}"]
        options = ["--set=image_splitting=false"]
        options += ["--set=feature_dtype=bfloat16"] * (name == "features")
        command = [sys.executable, "-m", "mm_assets", "build", "--set=precision=float32"]
        subprocess.run([*command, *places, *options], check=True, stdout=sys.stderr)
        yield name, folder / name


def stored_rows(cache):
    """Raw bytes, which both libraries read faster than they read arrays."""
    for item in cache:
        fields = {name: item[name].numpy().astype(kind).tobytes() for name, kind in FIELDS.items()}
        yield {"sample_id": item["sample_id"], **fields}


def as_item(row, kind):
    """Views of a baseline's buffers, with no copy."""
    (dtype, *shape), item = kind, {n: np.frombuffer(row[n], of) for n, of in FIELDS.items()}
    row_bytes = math.prod(shape) // 8 if dtype == "bits" else 2 * math.prod(shape)
    item["image_grid_thw"] = item["image_grid_thw"].reshape(-1, 3)
    item["visual_codes_packed"] = codes = item["visual_codes_packed"].reshape(-1, row_bytes)
    generated = len(item["generated_image_token_counts"])
    observed = len(item["image_grid_thw"]) - generated
    return item | {
        "sample_id": row["sample_id"],
        "image_roles": ["observation"] * observed + ["generated_state"] * generated,
        "visual_codes_shape": (len(codes), *shape),
        "visual_codes_dtype": dtype,
        "extras": {},
        "position_extras": (),
    }


def plain_collate(rows, kind, unpack):
    """What one would write with torch and NumPy alone."""

    items = [as_item(row, kind) for row in rows]

    def padded(name, fill):
        return pad_sequence([torch.tensor(item[name]) for item in items], True, fill)

    def joined(name):
        return np.concatenate([item[name] for item in items])

    ids = padded("input_ids", 0).long()
    lengths = torch.tensor([len(item["input_ids"]) for item in items])
    batch = {
        "input_ids": ids,
        "attention_mask": (torch.arange(ids.shape[1]) < lengths[:, None]).long(),
        "labels": padded("labels", -100).long(),
        "generated_sequence_mask": padded("generated_sequence_mask", False),
        "generated_flat_mask": torch.from_numpy(joined("generated_flat_mask")),
        "generated_image_token_counts": torch.from_numpy(joined("generated_image_token_counts")),
        "image_grid_thw": torch.from_numpy(joined("image_grid_thw")),
        "image_roles": [role for item in items for role in item["image_roles"]],
        "sample_ids": [item["sample_id"] for item in items],
    }
    codes = joined("visual_codes_packed")
    if kind[0] != "bits":
        return batch, torch.from_numpy(codes).view(torch.bfloat16)
    if unpack:
        codes = np.unpackbits(codes, axis=1).reshape(-1, *kind[1:])
    return batch, torch.from_numpy(codes)


class ArrowBatches:
    """One query a batch, and Arrow's own buffers: the fastest way that we found into `datasets`."""

    def __init__(self, dataset):
        self.dataset = dataset.with_format("arrow")

    def __len__(self):
        return len(self.dataset)

    def __getitems__(self, indexes):
        table = self.dataset[indexes]
        columns = {name: [cell.as_buffer() for cell in table[name]] for name in FIELDS}
        columns["sample_id"] = table["sample_id"].to_pylist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def in_datasets(rows, folder):
    datasets.Dataset.from_list(list(rows)).save_to_disk(folder)
    return lambda: ArrowBatches(datasets.load_from_disk(folder))


def in_litdata(rows, folder):
    folder.mkdir()
    writer = LitDataWriter(str(folder), chunk_bytes="64MB")
    for index, row in enumerate(rows):
        writer[index] = row
    writer.done()
    writer.merge()
    return partial(litdata.StreamingDataset, str(folder), shuffle=True)


def readers(store, folder):
    """Name to a maker of its dataset, and its collator."""
    cache = open_cache(store, "train")
    kind = cache[0]["visual_codes_dtype"], *cache[0]["visual_codes_shape"][1:]
    plain = partial(plain_collate, kind=kind)
    return {
        "mm-assets": (partial(open_cache, store, "train"), partial(collate, pad_token_id=0)),
        "datasets": (in_datasets(stored_rows(cache), folder / "datasets"), plain),
        "LitData": (in_litdata(stored_rows(cache), folder / "litdata"), plain),
    }


def make_loader(dataset, collator, workers):
    options = {"batch_size": BATCH_SIZE, "collate_fn": collator, "num_workers": workers}
    streams = isinstance(dataset, litdata.StreamingDataset)
    return DataLoader(dataset, shuffle=not streams, persistent_workers=workers > 0, **options)


def check(name, loader, cache, unpack):
    """Also the warm-up: every reader must give every sample once, in the same batch format."""
    seen = []
    for batch, codes in loader:
        items = [cache.by_id(sample_id) for sample_id in batch["sample_ids"]]
        expected, expected_codes = collate(items, 0, unpack=unpack)
        assert codes.dtype == expected_codes.dtype, name
        assert torch.equal(codes, expected_codes), name
        for key, value in batch.items():
            assert np.array_equal(value, expected[key]), (name, key)
        seen += batch["sample_ids"]
    assert sorted(seen) == sorted(cache.manifest["sample_id"]), name


def cpu_seconds():
    """Of this process and its workers."""
    workers = [psutil.Process(child.pid) for child in multiprocessing.active_children()]
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def medians(tasks, rounds, clock):
    """Seconds for each task. They take turns, so that a busy moment hits all alike."""
    seconds = {name: [] for name in tasks}
    for _ in range(rounds):
        for name, task in tasks.items():
            started = clock()
            task()
            seconds[name].append(clock() - started)
    return {name: statistics.median(values) for name, values in seconds.items()}


def drain(loader, samples):
    assert sum(len(batch["sample_ids"]) for batch, _ in loader) == samples


def plain_copy(cache):
    """Copies each batch's worth of the stored bytes to new memory, as a loader has to."""
    sizes = [sum(len(value) for value in row.values()) for row in stored_rows(cache)]
    data, step = np.ones(sum(sizes), np.uint8), sum(sizes) * BATCH_SIZE // len(sizes)

    def copy():
        for start in range(0, len(data), step):
            data[start : start + step].copy()

    return copy, len(data)


def drain_cold(folder, dataset, collator, samples):
    """Opening is timed too. The kernel keeps pages that a process has mapped."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    drain(make_loader(dataset(), collator, 0), samples)


def compare_reading(kind, store, folder, rounds, workers, clock):
    made, samples = readers(store, folder), len(open_cache(store, "train"))
    copy, size = plain_copy(open_cache(store, "train"))
    print(f"\n{samples:,} samples of {kind}, {size / 2**20:,.0f} MiB; samples a second\n")
    print(f"| Codes | Workers | {' | '.join(made)} | Over the faster | Share of a copy |")
    print("|---" * (len(made) + 4) + "|")

    def compare(tasks, *cells):
        seconds = medians(tasks | {"copy": copy}, rounds, clock)
        ours, best = seconds["mm-assets"], min(seconds["datasets"], seconds["LitData"])
        cells += tuple(f"{samples / seconds[name]:,.0f}" for name in made)
        print(
            f"| {' | '.join(cells)} | {best / ours:.2f} | {seconds['copy'] / ours:.0%} |",
            flush=True,
        )

    def warm(count, unpack):
        tasks, cache = {}, open_cache(store, "train")
        for name, (dataset, collator) in made.items():
            loader = make_loader(dataset(), partial(collator, unpack=unpack), count)
            check(name, loader, cache, unpack)
            tasks[name] = partial(drain, loader, samples)
        return tasks

    for unpack in (True, False) if kind == "bits" else (True,):
        for count in (0, workers):
            compare(warm(count, unpack), kind if unpack else "packed bits", str(count))
    gc.collect()
    os.sync()
    homes = {name: [folder / name.lower(), store / "data"][name == "mm-assets"] for name in made}
    cold = {
        name: partial(drain_cold, homes[name], dataset, partial(collator, unpack=True), samples)
        for name, (dataset, collator) in made.items()
    }
    compare(cold, f"{kind}, cold", "0")


def compare_planning(rounds, clock):
    lengths = np.random.default_rng(0).lognormal(7.8, 0.8, PLANNED_SAMPLES).astype(np.int64)
    lengths = lengths.clip(64, 32768)

    def plan(packed):
        return TokenBudgetSampler(lengths, 32768, world_size=8, packed=packed)

    tasks = {
        "stable argsort": lambda: np.argsort(lengths, kind="stable"),
        "padded plan": lambda: list(plan(packed=False)),
        "packed plan": lambda: list(plan(packed=True)),
    }
    seconds = medians(tasks, rounds, clock)
    print(f"\nAn epoch of {PLANNED_SAMPLES:,} samples, for one of 8 ranks\n")
    print("| Work | Seconds | Over argsort |\n|---|---|---|")
    for name, took in seconds.items():
        print(f"| {name} | {took:.2f} | {took / seconds['stable argsort']:.1f} |")
    print(f"\nPadding: {plan(packed=False).report().padding:.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    arguments = parser.parse_args()
    clock = cpu_seconds if arguments.cpu_time else time.perf_counter
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for kind, store in build_stores(Path(scratch)):
            (folder := Path(scratch, f"{kind}-copies")).mkdir()
            compare_reading(kind, store, folder, arguments.rounds, arguments.workers, clock)
    compare_planning(arguments.rounds, clock)


if __name__ == "__main__":
    main()
