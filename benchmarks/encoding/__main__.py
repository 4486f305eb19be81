"""Encoding on the CPU against the plain way, with a full-size tower of random weights."""

import argparse
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.encoding import builds
from benchmarks.encoding.parts import Parts, Picture, agreement
from benchmarks.encoding.rows import Row, read_rows, spread, write_source
from mm_assets import open_cache
from mm_assets.demo.corpus import write_corpus
from mm_assets.demo.standin import write_standin
from mm_assets.encoders.running.devices import describe, working_precision
from mm_assets.errors import MMAssetsError
from mm_assets.settings import Settings
from mm_assets.threads import core_count

_RELEASED_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
    "bsq_hidden_dim": 8192,
}
_SECTIONS = ("tower", "pixels", "build", "growth")
_POOL_ROWS = 64


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.encoding", description=__doc__)
    parser.add_argument("--source", help="default: the demo corpus")
    parser.add_argument("--overlay")
    parser.add_argument("--rows", type=int, default=4, help="rows of the whole build (4)")
    parser.add_argument("--images", type=int, default=6, help="images for the tower alone (6)")
    parser.add_argument("--only", nargs="+", choices=_SECTIONS, default=_SECTIONS)
    options = parser.parse_args()
    if min(options.rows, options.images) < 1:
        parser.error("--rows and --images must be at least 1")
    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
        try:
            _measure(options, Path(scratch))
        except MMAssetsError as error:
            parser.exit(1, f"{error}\n")


def _measure(options: argparse.Namespace, folder: Path) -> None:
    source, overlay = options.source, options.overlay
    if source is None:
        demo = write_corpus(folder / "demo")
        source, overlay = str(demo.source), str(demo.overlay)
    rows = read_rows(Settings(source=source, overlay=overlay), max(_POOL_ROWS, options.rows))
    if not rows:
        raise MMAssetsError(f"{source} has no accepted row to measure.")
    model = write_standin(folder / "model", vision=_RELEASED_TOWER)
    parts = Parts(model)
    pictures = [picture for row in rows for picture in parts.pictures(row)]

    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "pillow"))
    print(f"{describe('cpu')}, {core_count()} cores; {libraries}")
    if working_precision("cpu", "bfloat16") != "bfloat16":
        print("This CPU has no bfloat16: mm-assets computes in float32, and the others emulate it.")
    print(
        f"{len(rows)} rows, {len(pictures)} images; an image has "
        f"{np.mean([picture.patches for picture in pictures]):.0f} patches and costs "
        f"{np.mean([parts.flops(picture) for picture in pictures]) / 1e12:.2f} TFLOP on average\n"
    )
    _line("What", "Plain", "mm-assets", "Result", "Target")
    _line(*["---"] * 5)
    if "tower" in options.only:
        # Spread by size, so that large images have their share.
        by_size = sorted(pictures, key=lambda picture: picture.patches)
        _tower(parts, spread(by_size, options.images))
    if "pixels" in options.only:
        _pixels(parts, rows)
    if "build" in options.only:
        _build(parts, spread(rows, options.rows), model, folder)
    if "growth" in options.only:
        _growth(rows, folder)


def _tower(parts: Parts, pictures: Sequence[Picture]) -> None:
    got = parts.time_towers(pictures)
    plain, ours = got.flops / got.plain_seconds, got.flops / got.our_seconds
    _line(
        f"Tower, {len(pictures)} images, {got.flops / 1e12:.1f} TFLOP",
        f"{plain / 1e9:.0f} GFLOP/s",
        f"{ours / 1e9:.0f} GFLOP/s",
        f"{ours / plain:.2f}x",
        "1.8x",
    )
    _line(
        f"Share of the matrix peak, {got.peak / 1e9:.0f} GFLOP/s "
        f"(samples {min(got.peaks) / 1e9:.0f} to {max(got.peaks) / 1e9:.0f})",
        f"{plain / got.peak:.0%}",
        f"{ours / got.peak:.0%}",
        "",
        "78%",
    )
    _line(
        "Bits equal to float32's",
        f"{got.plain_agreement:.3%}",
        f"{got.our_agreement:.3%}",
        f"{100 * (got.our_agreement - got.plain_agreement):+.3f} points",
        "-0.05 or more",
    )


def _pixels(parts: Parts, rows: Sequence[Row]) -> None:
    got = parts.time_pixels(rows, core_count())
    plain, ours = f"{got.plain:.0f} images/s", f"{got.ours:.0f} images/s"
    _line("Pixels, one core", plain, ours, f"{got.ours / got.plain:.2f}x", "1.6x")
    for threads, rate in got.by_threads.items():
        if threads > 1:
            gain = f"{rate / got.by_threads[1]:.2f}x one thread"
            _line(f"Pixels, {threads} threads", "", f"{rate:.0f} images/s", gain, "")


def _build(parts: Parts, rows: Sequence[Row], model: Path, folder: Path) -> None:
    shard = write_source(rows, folder / "source")
    loop = builds.run_plain("loop", shard, model, folder / "loop.parquet")
    ours = builds.run_build(shard, model, folder / "store")
    mapped = builds.run_plain("map", shard, model, folder / "map.parquet")

    pictures = [picture for row in rows for picture in parts.pictures(row)]
    work = (
        f"Whole build, {len(rows)} rows, {len(pictures)} images "
        f"({len({picture.data for picture in pictures})} distinct), "
        f"{sum(map(parts.flops, pictures)) / 1e12:.1f} TFLOP"
    )
    for name, run in ((work, loop), ("The same, plain under `datasets.map`", mapped)):
        gain = f"{run.seconds / ours.seconds:.2f}x"
        _line(name, f"{run.seconds:.1f} s", f"{ours.seconds:.1f} s", gain, "1.7x")
    peaks = f"{_gigabytes(loop)} ({_gigabytes(mapped)} under `map`)"
    _line("Peak memory of that build", peaks, _gigabytes(ours), "", "")

    cache = open_cache(folder / "store")
    stored = np.concatenate([cache[i]["visual_codes_packed"].numpy() for i in range(len(cache))])
    theirs = b"".join(pq.read_table(folder / "loop.parquet")["codes"].to_pylist())
    same = agreement(stored.ravel(), np.frombuffer(theirs, np.uint8))
    _line("Bits equal in the two builds", "", "", f"{same:.3%}", "")


def _growth(rows: Sequence[Row], folder: Path) -> None:
    # The small tower: 1.3 GB of weights would hide any growth in memory.
    once, tenfold = builds.run_growing_shard(rows, write_standin(folder / "small"), folder)
    memory = f"{_gigabytes(once)} to {_gigabytes(tenfold)}"
    growth = f"{tenfold.peak_bytes / once.peak_bytes:.2f}x"
    _line("Shard 10 times as large: peak memory", "", memory, growth, "1.2x or less")
    times = f"{once.seconds:.1f} s to {tenfold.seconds:.1f} s"
    growth = f"{tenfold.seconds / once.seconds:.2f}x"
    _line("Shard 10 times as large: time", "", times, growth, "11x or less")


def _gigabytes(run: builds.Run) -> str:
    return f"{run.peak_bytes / 1e9:.2f} GB"


def _line(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
