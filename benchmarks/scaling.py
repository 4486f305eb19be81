"""How a build scales with workers and with shards, and what one with nothing to do costs."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest.mock import patch

from mm_assets.demo.standin import write_standin
from mm_assets.encoders.running.devices import describe
from mm_assets.pipeline.build import Build
from mm_assets.threads import core_count
from mm_assets_tests.kit.cluster import Cluster
from mm_assets_tests.kit.corpus import edited, make_row
from mm_assets_tests.kit.project import Project, run_command
from mm_assets_tests.kit.s3 import BUCKET, S3Server

_SECTIONS = ("workers", "shards", "nothing", "edits", "bucket")
_TOWER = {"depth": 12, "hidden_size": 512, "intermediate_size": 2048, "num_heads": 8}
_WORKER_SHARDS, _WORKER_ROWS, _PICTURE = 8, 4, (384, 384)
_SMALL, _LARGE, _CONFIGS = 163, 1630, 15
# What the manifest and the release leave in a store.
_PUBLISHED = ("releases", "ledgers", "receipts/split_manifest", "data/split_manifest")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_SECTIONS, default=_SECTIONS)
    options = parser.parse_args()
    print(f"{describe('cpu')}, {core_count()} cores", flush=True)
    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
        folder = Path(scratch)
        if "workers" in options.only:
            _workers(folder / "workers")
        if {"shards", "nothing"} & set(options.only):
            model = write_standin(folder / "model")
            small = _built(folder / "small", model, _SMALL)
            if "nothing" in options.only:
                _nothing_to_do(small)
            if "shards" in options.only:
                _shards(small, _built(folder / "large", model, _LARGE))
        if "bucket" in options.only:
            _bucket(folder / "bucket")
        if "edits" in options.only:
            _edits(_built(folder / "edits", write_standin(folder / "edits-model"), 200))


def _edits(project: Project) -> None:
    shards, seeds = sorted(project.rows), iter(range(1000, 2000))

    def history_bytes() -> int:
        return sum(file.stat().st_size for file in project.store.glob("dagster/**/*.db*"))

    def rebuild(*edited: str) -> tuple[float, float]:
        for shard in edited:
            project.write(shard, [make_row(next(seeds))])
        before, seconds = history_bytes(), _seconds(project.build_by_command)
        return seconds, (history_bytes() - before) / 1e6

    rebuild(shards[1])  # Brings Dagster's history up to the store, which was built without it.
    rounds = [(rebuild(*shards[99:101]), rebuild(shards[0], shards[-1])) for _ in range(3)]
    print(f"\n`mm-assets build` after editing two of {len(shards)} shards, median of 3")
    for name, some in zip(("neighbours", "first and last"), zip(*rounds, strict=True), strict=True):
        seconds, grown = map(statistics.median, zip(*some, strict=True))
        print(f"  {name}: {seconds:.1f} s, {grown:.2f} MB of history")
    print(f"  {statistics.median(far[0] / near[0] for near, far in rounds):.2f} times", flush=True)


def _bucket(folder: Path) -> None:
    """Needs SeaweedFS's `weed` on the PATH."""
    import s3fs

    (folder / "server").mkdir(parents=True)
    server, requests = S3Server(shutil.which("weed"), folder / "server"), []
    call = s3fs.S3FileSystem._call_s3

    async def counted(*arguments: object, **named: object) -> object:
        requests.append(str(named.get("Key")))
        return await call(*arguments, **named)

    def count(action: Callable[[], object]) -> list[str]:
        requests.clear()
        # As on another machine, which remembers nothing.
        with patch.dict(
            os.environ, server.environment, XDG_CACHE_HOME=tempfile.mkdtemp(dir=folder)
        ):
            action()
        return list(requests)

    def plan() -> None:
        with Build(project.resolved(), "benchmark") as build:
            assert build.plan().release

    project = _built(folder, write_standin(folder / "model"), _SMALL)
    server.start()
    try:
        with patch.object(s3fs.S3FileSystem, "_call_s3", counted):
            project.store = f"s3://{BUCKET}/store"
            count(project.build)
            print(f"\nA plan of {_SMALL} fresh shards makes {len(count(plan)):,} requests")
            project.write("New/0.parquet", [make_row(n) for n in range(1000, 1100)])
            reads = sum("/data/encoded_cache/" in key for key in count(project.build))
            print(f"Adding 200 pictures makes {reads:,} requests for files of features")
    finally:
        server.stop()


def _workers(folder: Path) -> None:
    project = Project(folder, write_standin(folder / "model", vision=_TOWER))
    for shard in range(_WORKER_SHARDS):
        seeds = range(shard * _WORKER_ROWS, (shard + 1) * _WORKER_ROWS)
        project.write(f"Shapes/{shard}.parquet", [make_row(n, size=_PICTURE) for n in seeds])
    images = 2 * _WORKER_SHARDS * _WORKER_ROWS
    with closing(Cluster(folder)) as cluster:

        def build(**changes: int) -> dict:
            shutil.rmtree(project.store, ignore_errors=True)
            return project.build(dask_scheduler=cluster.address, precision="float32", **changes)

        def whole() -> tuple[float, float]:
            """Its seconds, and the seconds that all workers together spent encoding."""
            started = time.perf_counter()
            assert build()["images_encoded"] == images
            seconds = time.perf_counter() - started
            receipts = project.store.glob("receipts/encoded_cache/*.json")
            summaries = [json.loads(path.read_bytes())["summary"] for path in receipts]
            return seconds, sum(summary["model_seconds"] for summary in summaries)

        cluster.add("a")
        pairs = []
        for name in "bcd":
            cluster.add(name)
            build(max_source_shards=2)  # Both workers import torch and load the model.
            two = whole()
            cluster.kill(name)
            pairs.append((whole(), two))
    one, two = sorted(pairs, key=lambda pair: pair[0][0] / pair[1][0])[1]
    print(f"\nA whole build of {images} images on Dask, the median of 3 pairs")
    for count, (seconds, encoding) in enumerate((one, two), 1):
        print(
            f"  {count} worker{'s' if count > 1 else ' '} {seconds:5.1f} s, encoding for "
            f"{encoding / count / seconds:.0%} of it, at {encoding / images:.3f} s an image"
        )
    print(f"  {one[0] / two[0]:.2f} times", flush=True)


def _nothing_to_do(project: Project) -> None:
    def build() -> None:
        done = run_command("build", "--json", *project.options())
        assert json.loads(done.stdout)["run_id"] is None

    build()  # Brings Dagster's history up to the store, which was built without it.
    baseline = partial(subprocess.run, [sys.executable, "-c", "import dagster"], check=True)
    rounds = [(_seconds(build), _seconds(baseline)) for _ in range(5)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    print(f"\n`mm-assets build` with nothing to do, {_SMALL} shards, best of 5")
    print(
        f"  {ours:.2f} s, `import dagster` {theirs:.2f} s: "
        f"{ours / theirs:.2f} times (target 4 or less)"
    )


def _shards(*projects: Project) -> None:
    # In turns, so that a change in the machine's load hits both sizes.
    rounds = [[_store_wide_costs(project) for project in projects] for _ in range(5)]
    print(f"\nSeconds, best of 5 {_SMALL:>6} {_LARGE:>6}  times (target 12 or less)")
    for name in rounds[0][0]:
        small, large = (min(costs[name] for costs in size) for size in zip(*rounds, strict=True))
        print(f"  {name:<16} {small:6.3f} {large:6.3f}  {large / small:5.1f}")


def _built(folder: Path, model: Path, shards: int) -> Project:
    project = Project(folder, model)
    for number in range(shards):
        row = make_row(number)
        rows = [edited(row, question=f"What is in figure {number}.{n}?") for n in range(4)]
        project.write(f"Config {number % _CONFIGS}/{number:05}.parquet", rows)
    assert project.build()["rows"] == 4 * shards
    return project


def _store_wide_costs(project: Project) -> dict[str, float]:
    with Build(project.resolved(), "benchmark") as build:
        plan = _seconds(build.plan)
        for name in _PUBLISHED:
            shutil.rmtree(project.store / name)
        (project.store / "current").unlink()
        manifest = _seconds(build.run_manifest)
        release = _seconds(partial(build.run_release, lambda *_: None))
        return {"plan": plan, "manifest": manifest, "release": release}


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
