"""Shuffled, collated samples a second beside `datasets` and LitData, and epoch planning.

    python -m benchmarks.reading [--rounds 3] [--workers 2] [--cpu-time] [--folder DIR]

Needs the `bench` extra. It first builds a store of bits and one of features, which takes half of
the time. With `--folder` those stay, and a later run uses them again.

Our reader checks the CRC-32 of every byte that it gives, as it always does; the others check none.

All three map their files. `datasets` is read with one Arrow query a batch, and both it and LitData
collate with `pad_sequence` and `numpy.unpackbits`. Each must first give every sample once, in
batches equal to ours.

A cold epoch starts with its files out of the page cache, and includes opening them. Each runs in a
process of its own, since the kernel keeps pages that are mapped and LitData leaves its maps open.
An epoch that reads less than its data from the disk is an error. Ours is timed with `shuffle=True`,
and with a sampler that tells the coming batches, as `TokenBudgetSampler` and `with_cache` do.

Planning is timed from making the sampler to listing one rank's batches.
"""

import argparse
import gc
import logging
import math
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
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
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from benchmarks.figure import show
from mm_assets import TokenBudgetSampler, collate, open_cache
from mm_assets.demo.corpus import GRAPHS, write_corpus
from mm_assets.demo.standin import write_standin
from mm_assets.reader.sampling.coming import LookingAhead
from mm_assets_tests.kit.checkpoints import write_idefics3

BATCH_SIZE = 16
PLANNED_SAMPLES = 2_000_000
FEATURE_WIDTH = 2048
_IN_THE_MANUAL = {"features": "from memory", "features, cold, told what comes": "from disk"}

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
    for seed in range(0 if (folder / "source").exists() else 4):
        corpus = write_corpus(folder / f"corpus-{seed}", seed=seed)
        for config in corpus.source.iterdir():
            shards = corpus.overlay / "data" if config.name == GRAPHS else config
            shutil.copytree(shards, folder / "source" / f"{config.name} {seed}")
    tower = {"patch_size": 8, "hidden_size": 16, "num_heads": 1, "depth": 3}
    wide = {"scale_factor": 1, "width": FEATURE_WIDTH}
    models = {
        "bits": (folder / "uniar", partial(write_standin, vision=tower)),
        "features": (folder / "idefics3", partial(write_idefics3, **wide)),
    }
    for name, (model, write) in models.items():
        if not model.exists():
            write(model)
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


def open_arrow(folder):
    return ArrowBatches(datasets.load_from_disk(folder))


def in_datasets(rows, folder):
    datasets.Dataset.from_list(list(rows)).save_to_disk(folder)
    return partial(open_arrow, folder)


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
        "LitData": (in_litdata(stored_rows(cache), folder / "lit"), plain),
    }


def make_loader(dataset, collator, workers, ahead=False):
    options = {"collate_fn": collator, "num_workers": workers, "persistent_workers": workers > 0}
    if ahead:
        batches = BatchSampler(RandomSampler(dataset), BATCH_SIZE, drop_last=False)
        return DataLoader(dataset, batch_sampler=LookingAhead(batches), **options)
    streams = isinstance(dataset, litdata.StreamingDataset)
    return DataLoader(dataset, BATCH_SIZE, shuffle=not streams, **options)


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


def cold_epoch(folder, dataset, collator, workers, ahead, clock):
    """Its seconds, and the bytes that came from the disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = clock()
    loader = make_loader(opened := dataset(), partial(collator, unpack=True), workers, ahead)
    drain(loader, len(opened))
    seconds, processes = clock() - started, [psutil.Process(), *psutil.Process().children()]
    return seconds, sum(process.io_counters().read_bytes for process in processes)


def cold_medians(readers, rounds, workers, size, clock):
    """Each reader is its folder, the maker of its dataset, its collator, and whether it is told."""
    seconds = {name: [] for name in readers}
    for _ in range(rounds):
        for name, (folder, dataset, collator, ahead) in readers.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                epoch = pool.submit(cold_epoch, folder, dataset, collator, workers, ahead, clock)
                took, read = epoch.result()
            if read < 0.9 * size:
                raise RuntimeError(f"{name} read {read:,} of {size:,} bytes from the disk.")
            seconds[name].append(took)
    return {name: statistics.median(values) for name, values in seconds.items()}


def compare_reading(kind, store, folder, rounds, workers, clock):
    made, samples = readers(store, folder), len(open_cache(store, "train"))
    copy, size = plain_copy(open_cache(store, "train"))
    print(f"\n{samples:,} samples of {kind}, {size / 2**20:,.0f} MiB; samples a second\n")

    def compare(seconds, own, what, count):
        ours, theirs = seconds[own], (seconds["datasets"], seconds["LitData"])
        print(
            f"{what}, {count} workers: {samples / ours:,.0f}; datasets {samples / theirs[0]:,.0f}; "
            f"LitData {samples / theirs[1]:,.0f}; {min(theirs) / ours:.2f} times the faster, and "
            f"{seconds['copy'] / ours:.0%} of a copy",
            flush=True,
        )
        if what in _IN_THE_MANUAL:
            faster = min(("datasets", "LitData"), key=seconds.get)
            work = f"Reading an epoch of features {_IN_THE_MANUAL[what]}, with {count} workers"
            rates = f"{samples / ours:,.0f} samples/s", f"{faster}: {samples / min(theirs):,.0f}"
            show(work, *rates, f"{min(theirs) / ours:.2f} times as fast", rounds)

    def warm(count, unpack):
        tasks, cache = {}, open_cache(store, "train")
        for name, (dataset, collator) in made.items():
            loader = make_loader(dataset(), partial(collator, unpack=unpack), count)
            check(name, loader, cache, unpack)
            tasks[name] = partial(drain, loader, samples)
        return tasks

    gc.collect()
    os.sync()
    list(DataLoader(range(2)))  # Or each cold epoch would wait for PyTorch's late imports.
    homes = {
        "mm-assets": store / "data",
        "datasets": folder / "datasets",
        "LitData": folder / "lit",
    }
    cold = {name: (homes[name], *made[name], False) for name in made}
    cold["told"] = (*cold["mm-assets"][:-1], True)
    for count in (0, workers):
        seconds = cold_medians(cold, rounds, count, size, clock)
        seconds |= medians({"copy": copy}, rounds, clock)
        compare(seconds, "mm-assets", f"{kind}, cold", count)
        compare(seconds, "told", f"{kind}, cold, told what comes", count)
    for unpack in (True, False) if kind == "bits" else (True,):
        for count in (0, workers):
            seconds = medians(warm(count, unpack) | {"copy": copy}, rounds, clock)
            compare(seconds, "mm-assets", kind if unpack else "packed bits", count)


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
    for name, took in seconds.items():
        print(f"{name}: {took:.2f} s, {took / seconds['stable argsort']:.1f} times the argsort")
    print(f"\nPadding: {plan(packed=False).report().padding:.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="keeps the stores for another run")
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    arguments = parser.parse_args()
    clock = cpu_seconds if arguments.cpu_time else time.perf_counter
    datasets.disable_progress_bars()
    logging.getLogger("mm_assets").setLevel(logging.ERROR)  # The towers are untrained on purpose.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for kind, store in build_stores(arguments.folder or Path(scratch)):
            (folder := Path(scratch, f"{kind}-copies")).mkdir()
            compare_reading(kind, store, folder, arguments.rounds, arguments.workers, clock)
    compare_planning(arguments.rounds, clock)


if __name__ == "__main__":
    main()
