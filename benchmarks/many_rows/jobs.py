"""The time and memory of each job that takes in a whole store, beside a store of one partition."""

import argparse
import multiprocessing
import pickle
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.many_rows import forging, reshuffling
from benchmarks.many_rows.forging import ROWS, forged_partitions, inputs_of
from mm_assets.lineage.checks import require_sound
from mm_assets.lineage.diff import diff
from mm_assets.lineage.gc import collect
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.lineage.takedown.purge import purge
from mm_assets.pipeline.steps.cache_release import publish_release
from mm_assets.pipeline.steps.split_manifest import build_manifest
from mm_assets.report.page import write_report
from mm_assets.settings.datasets import DATASET
from mm_assets.sources.identity import sample_id


def _publish(folder: Path, partitions: str = "first", name: str = "first") -> str:
    inputs = inputs_of(folder)
    forged = forged_partitions(folder, partitions, inputs.store)
    manifest = build_manifest(inputs, forged, "benchmark")
    published = publish_release(inputs, forged, manifest, "benchmark", require_sound)
    (folder / name).write_text(published.release)
    return f"{published.summary['rows']:,} rows, {published.summary['distinct_images']:,} pictures"


def _exclude(folder: Path) -> str:
    one = sample_id(DATASET, "part-00000.jsonl", 7)
    exclude(str(folder / "store"), [], [one], "To be measured")
    return _publish(folder, name="excluded")


def _diff(folder: Path, other: str = "excluded") -> str:
    found = diff(str(folder / "store"), *((folder / name).read_text() for name in ("first", other)))
    return (
        f"{len(found.added):,} added, {len(found.removed):,} removed, {found.unchanged:,} the same"
    )


def _report(folder: Path) -> str:
    report = write_report(str(folder / "store"), folder / "report.html", "current")
    return f"{report.rows:,} rows, {report.bytes / 1e6:.1f} MB"


def _private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _open(folder: Path) -> str:
    from mm_assets import open_cache

    before = _private_bytes()
    cache = open_cache(folder / "store", "train")
    tokens, size = int(cache.lengths.sum()), len(pickle.dumps(cache))
    own = (_private_bytes() - before) / 1e6
    return f"{tokens:,} tokens; {own:.0f} MB not shared; {size / 1e6:.1f} MB sent to a worker"


def _sample(folder: Path) -> str:
    from mm_assets import TokenBudgetSampler, open_cache

    sampler = TokenBudgetSampler(open_cache(folder / "store", "train").lengths, 32_768, 0, 8)
    return f"{sum(1 for _ in sampler):,} batches for one of 8 ranks"


def _collect(folder: Path) -> str:
    return f"{len(collect(str(folder / 'store'), 1).files):,} files would go"


def _purge(folder: Path) -> str:
    return f"{len(purge(str(folder / 'store')).files):,} files would go"


def _diff_shifted(folder: Path) -> str:
    return _diff(folder, "shifted")


_JOBS: dict[str, Callable[[Path], str]] = {
    "release": _publish,
    "exclusion": _exclude,
    "diff": _diff,
    "report": _report,
    "open": _open,
    "sampler": _sample,
    "gc, dry": _collect,
    "purge, dry": _purge,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.many_rows", description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000, help="Each takes 1.2 kB of disk.")
    parser.add_argument(
        "--shifted", action="store_true", help="Also diff a release whose rows have all moved."
    )
    parser.add_argument("--pictures", type=int, default=4_000_000, help="To reshuffle.")
    options = parser.parse_args()
    if options.pictures:
        _reshuffle(options.pictures // ROWS)
    if options.rows:
        _whole_store(options.rows // ROWS, options.shifted)


def _reshuffle(partitions: int) -> None:
    runs = []
    for count in (partitions // 4, partitions):
        with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
            apart(reshuffling.prepare, Path(scratch), count)
            seconds, peak, _ = apart(reshuffling.refer, Path(scratch))
        runs.append((count * ROWS, seconds, peak))
        print(f"{count * ROWS:,} pictures reshuffled: {seconds:.0f} s, {peak / 1e9:.2f} GB")
    (few, quick, low), (many, slow, high) = runs
    each = (high - low) / (many - few)
    print(f"{slow / quick:.1f} times as long, and {each:.0f} B a picture", flush=True)


def _whole_store(partitions: int, shifted: bool) -> None:
    counts = (1, partitions)
    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
        folders = [Path(scratch, str(count)) for count in counts]

        def measure(name: str, job: Callable[[Path], str]) -> None:
            (_, base, _), (seconds, peak, said) = (apart(job, folder) for folder in folders)
            each = (peak - base) / (counts[1] * ROWS)
            print(
                f"{name}: {seconds:.0f} s, {peak / 1e9:.2f} GB, {each:.0f} B a row. {said}",
                flush=True,
            )

        for folder, count in zip(folders, counts, strict=True):
            apart(forging.build_original, folder)
            apart(forging.forge, folder, "first", range(count))
        for name, job in _JOBS.items():
            measure(name, job)
        if shifted:
            for folder, count in zip(folders, counts, strict=True):
                apart(forging.forge, folder, "second", range(1, count + 1))
                apart(_publish, folder, "second", "shifted")
            measure("diff, all rows moved", _diff_shifted)


def apart(job: Callable[..., Any], *arguments: Any) -> tuple[float, int, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, job, *arguments).result()


def _measured(job: Callable[..., Any], *arguments: Any) -> tuple[float, int, Any]:
    started, said = time.monotonic(), job(*arguments)
    # Not `getrusage`, whose peak starts from the parent's.
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return time.monotonic() - started, peak, said
