"""Pictures a second, as whole processes from an empty store, in alternating pairs.

Both sides decode each picture, prepare its pixels, tokenise its row and store zeros for features.
The stock processor makes normalised floats of the pixels. We make bytes, and leave the rest to the
tower, so that part is timed on one side only. `datasets.map` hashes, validates and flushes nothing.

After each pair, the store's number of bytes is written to one file and flushed, both through the
page cache and past it. The faster of the two is the disk's limit.
"""

import argparse
import mmap
import os
import shutil
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.chats import write_rows
from benchmarks.encoding.builds import run_module
from benchmarks.figure import show, show_speed
from mm_assets.store.releases import readable_current
from mm_assets.store.store import Store
from mm_assets_tests.kit.checkpoints import edit_json, write_qwen3_vl

_BLOCK_BYTES = 16 << 20


def _pair(folder: Path, source: Path, model: str) -> tuple[float, float, float, float]:
    """Seconds of our build, of its encoding, of `datasets.map` and of a flushed write."""
    out = folder / "out"
    options = ["--source", source, "--model", model, "--store", out, "--set=device=cpu", "--json"]
    ours = run_module("benchmarks.feeding.null_tower", "build", *options, folder=folder)
    store = Store(out)
    built = readable_current(store)[1].partition_receipts.values()
    tokens, encoding = (
        sum(store.receipt(stage, keys[stage]).summary[name] for keys in built)
        for stage, name in (("tokenized_rows", "tokens"), ("encoded_cache", "model_seconds"))
    )
    size = sum(entry.size for entry in store.files.list("data").values())
    _remove(out)
    plain = run_module("benchmarks.feeding.plain", source, model, out)
    _remove(out)
    if tokens != int(plain.printed):
        raise RuntimeError(f"We made {tokens:,} tokens, and the plain way {plain.printed}")
    writes = [_flushed_write(out, size, 0)]
    with suppress(AttributeError, OSError):  # Not every system has direct writes.
        writes.append(_flushed_write(out, size, os.O_DIRECT))
    return ours.seconds, encoding, plain.seconds, min(writes)


def _flushed_write(folder: Path, size: int, flags: int) -> float:
    block = mmap.mmap(-1, _BLOCK_BYTES)
    block.write(os.urandom(_BLOCK_BYTES))
    folder.mkdir()
    try:
        started = time.perf_counter()
        with open(os.open(folder / "file", os.O_WRONLY | os.O_CREAT | flags), "wb", 0) as file:
            while (left := size - file.tell()) > 0:
                file.write(memoryview(block)[: left + -left % mmap.PAGESIZE])
            os.fsync(file)
        return time.perf_counter() - started
    finally:
        _remove(folder)


def _remove(folder: Path) -> None:
    """So that the next process does not wait for this one's unwritten pages."""
    shutil.rmtree(folder)
    os.sync()


def _at_released_sizes(folder: Path, width: int) -> str:
    """A tiny checkpoint with four outputs, which leaves these pictures about their size."""

    def enlarge(config: dict) -> None:
        config["image_processor"]["size"] = {"shortest_edge": 256**2, "longest_edge": 4096**2}

    edit_json(write_qwen3_vl(folder / "model", width=width) / "processor_config.json", enlarge)
    return str(folder / "model")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.feeding", description=__doc__)
    parser.add_argument("--pictures", type=int, default=1000)
    parser.add_argument("--width", type=int, default=2048, help="2048 stores 4.9 MB a picture.")
    parser.add_argument("--pairs", type=int, default=3)
    options, rounds = parser.parse_args(), []
    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
        folder, count = Path(scratch), options.pictures
        write_rows(source := folder / "source", count, pictures=True)
        model = _at_released_sizes(folder, options.width)
        for _ in range(options.pairs):
            rounds.append(_pair(folder, source, model))
            line = "  {:.1f} s, {:.1f} of them encoding; datasets.map {:.1f} s; a write {:.1f} s"
            print(line.format(*rounds[-1]), flush=True)
    work = f"Building {count:,} JPEGs with a free tower, {options.width:,} values wide"
    show_speed(work, "`datasets.map`", [(one[0], one[2]) for one in rounds])
    whole, stage = (statistics.median(one[3] / one[part] for one in rounds) for part in (0, 1))
    ours, encoding, _, write = map(statistics.median, zip(*rounds, strict=True))
    show(
        "The same build, beside the disk's limit",
        f"{ours:.3g} s, with {encoding:.3g} s of encoding",
        f"one flushed write of its bytes: {write:.3g} s",
        f"{whole:.0%} of that speed, and {stage:.0%} while encoding",
        len(rounds),
    )


if __name__ == "__main__":
    main()
