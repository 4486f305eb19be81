"""Shuffled, collated samples a second beside `datasets` and LitData, and epoch planning.

    python -m benchmarks.reading [--store DIR] [--rounds 5] [--workers 2] [--cpu-time]

Needs the `bench` extra. Without `--store` it first builds one from the demo's puzzles.
"""

import argparse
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

BATCH_SIZE = 16
MAX_SAMPLES = 5000
PLANNED_SAMPLES = 2_000_000
CODE_SHAPE = (4, 4, 64)
ROW_BYTES = 128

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


def build_store(folder):
    """Four demo corpora. Small patches give pictures as many positions as real ones have."""
    for seed in range(4):
        corpus = write_corpus(folder / f"corpus-{seed}", seed=seed)
        for config in corpus.source.iterdir():
            shards = corpus.overlay / "data" if config.name == GRAPHS else config
            shutil.copytree(shards, folder / "source" / f"{config.name} {seed}")
    tower = {"patch_size": 8, "hidden_size": 16, "num_heads": 1, "depth": 3}
    model = write_standin(folder / "model", vision=tower)
    places = [f"--source={folder / 'source'}", f"--model={model}", f"--store={folder / 'store'}"]
    command = [sys.executable, "-m", "mm_assets", "build", "--set=precision=float32", *places]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return folder / "store"


def stored_rows(cache):
    """Raw bytes, which both libraries read faster than they read arrays."""
    for item in cache:
        fields = {name: item[name].numpy().astype(kind).tobytes() for name, kind in FIELDS.items()}
        yield {"sample_id": item["sample_id"], **fields}


def as_item(row):
    """Views of a baseline's buffers, with no copy."""
    item = {name: np.frombuffer(row[name], kind) for name, kind in FIELDS.items()}
    item["image_grid_thw"] = item["image_grid_thw"].reshape(-1, 3)
    item["visual_codes_packed"] = codes = item["visual_codes_packed"].reshape(-1, ROW_BYTES)
    generated = len(item["generated_image_token_counts"])
    observed = len(item["image_grid_thw"]) - generated
    return item | {
        "sample_id": row["sample_id"],
        "image_roles": ["observation"] * observed + ["generated_state"] * generated,
        "visual_codes_shape": (len(codes), *CODE_SHAPE),
        "visual_codes_dtype": "bits",
        "extras": {},
        "position_extras": (),
    }


def our_collate(rows, unpack):
    return collate([as_item(row) for row in rows], 0, unpack=unpack)


def plain_collate(rows, unpack):
    """What one would write with torch and NumPy alone."""

    items = [as_item(row) for row in rows]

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
    if unpack:
        codes = np.unpackbits(codes, axis=1).reshape(-1, *CODE_SHAPE)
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
    return datasets.load_from_disk(folder)


def in_litdata(rows, folder):
    folder.mkdir()
    writer = LitDataWriter(str(folder), chunk_bytes="64MB")
    for index, row in enumerate(rows):
        writer[index] = row
    writer.done()
    writer.merge()
    return partial(litdata.StreamingDataset, str(folder), shuffle=True)


def readers(cache, folder):
    """Name to a maker of its dataset, and its collator."""
    arrow = ArrowBatches(in_datasets(stored_rows(cache), folder / "datasets"))
    stream = in_litdata(stored_rows(cache), folder / "litdata")
    return {
        "mm-assets": (lambda: cache, partial(collate, pad_token_id=0)),
        "datasets": (lambda: arrow, plain_collate),
        "LitData": (stream, plain_collate),
        "datasets + our collate": (lambda: arrow, our_collate),
        "LitData + our collate": (stream, our_collate),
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
        assert codes.dtype == torch.uint8, name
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


def compare_reading(cache, folder, rounds, workers, clock):
    made = readers(cache, folder)
    print(f"\n{len(cache):,} samples of {cache.lengths.mean():,.0f} tokens; samples a second\n")
    print(f"| Codes | Workers | {' | '.join(made)} | Over the faster | With our collate |")
    print("|---" * (len(made) + 4) + "|")
    for unpack in (True, False):
        for count in (0, workers):
            tasks = {}
            for name, (dataset, collator) in made.items():
                loader = make_loader(dataset(), partial(collator, unpack=unpack), count)
                check(name, loader, cache, unpack)
                tasks[name] = partial(drain, loader, len(cache))
            rates = {
                name: len(cache) / took for name, took in medians(tasks, rounds, clock).items()
            }
            cells = ["unpacked" if unpack else "packed", str(count)]
            cells += [f"{rate:,.0f}" for rate in rates.values()]
            for suffix in ("", " + our collate"):
                best = max(rates[library + suffix] for library in ("datasets", "LitData"))
                cells.append(f"{rates['mm-assets'] / best:.2f}")
            print(f"| {' | '.join(cells)} |", flush=True)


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
    parser.add_argument("--store", type=Path, help="a UniAR store whose train split to read")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    arguments = parser.parse_args()
    clock = cpu_seconds if arguments.cpu_time else time.perf_counter
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        cache = open_cache(arguments.store or build_store(Path(scratch)), split="train")
        if len(cache) > MAX_SAMPLES or cache[0]["visual_codes_shape"][1:] != CODE_SHAPE:
            parser.error(f"give a UniAR store of at most {MAX_SAMPLES} samples: they are copied")
        compare_reading(cache, Path(scratch), arguments.rounds, arguments.workers, clock)
    compare_planning(arguments.rounds, clock)


if __name__ == "__main__":
    main()
