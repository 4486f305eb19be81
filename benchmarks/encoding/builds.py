"""Whole builds, each a process of its own, start-up included."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.encoding.rows import Row, distinct_copies, write_source

_SMALL_SHARD_ROWS = 50
# Importing our tower sets these, and the plain side must not inherit them.
_OUR_TUNING = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")

# A child's peak memory starts from its parent's, so a bare interpreter stands between.
_METER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
printed = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE, text=True).stdout
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
peak *= 1 if sys.platform == "darwin" else 1024
print(json.dumps([time.perf_counter() - start, peak, printed]))
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    printed: str


def run_plain(way: str, shard: Path, model: Path, out: Path) -> Run:
    return run_module("benchmarks.encoding.plain", way, shard, model, out)


def run_build(shard: Path, model: Path, store: Path) -> Run:
    source = shard.parent.parent
    options = ["--source", source, "--model", model, "--store", store, "--set", "device=cpu"]
    return run_module("mm_assets", "build", *options, "--json", folder=store.parent)


def run_growing_shard(rows: Sequence[Row], model: Path, folder: Path) -> tuple[Run, Run]:
    """A build of one shard, then of one with ten times the rows and the distinct images."""
    small = distinct_copies(rows, _SMALL_SHARD_ROWS)
    runs = []
    for times in (1, 10):
        shard = write_source(distinct_copies(small, times * len(small)), folder / f"source-{times}")
        runs.append(run_build(shard, model, folder / f"store-{times}"))
    once, tenfold = (json.loads(run.printed)["images_encoded"] for run in runs)
    if tenfold != 10 * once:
        raise RuntimeError(f"The larger shard encoded {tenfold} images, not 10 times {once}")
    return runs[0], runs[1]


def run_module(module: str, *arguments: str | Path, folder: Path | None = None) -> Run:
    # Neither a mm-assets.toml in the checkout nor the user's environment may change the settings.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("MM_ASSETS_", "DAGSTER_HOME", *_OUR_TUNING))
    }
    root = str(Path(__file__).parents[2])
    environment |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": root}
    command = [sys.executable, "-c", _METER, sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder)
    if done.returncode:
        raise RuntimeError(f"{module} failed:\n{done.stderr}")
    return Run(*json.loads(done.stdout))
