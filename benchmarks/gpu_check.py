"""Holds full-size random towers to transformers on a GPU, times them, and runs the CUDA tests.

It needs no network and no Dagster. Without a GPU it does the same on the CPU, with few pictures.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers

from benchmarks import towers
from mm_assets.encoders.cpu import onednn
from mm_assets.encoders.running.devices import describe
from mm_assets.encoders.running.pools import torch_pool
from mm_assets.threads import core_count

_ROOT = Path(__file__).parents[1]
_PAIRS = 3
_SECONDS = 10
"""Of stock's work in each pair, on a GPU."""


def timed(device: str, work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter() - started


def matrix_peak(device: str) -> float:
    """FLOP/s of large products. On a CPU each core has its own, with packed weights."""
    size, count = (2048, 4 * core_count()) if device == "cpu" else (8192, 20)
    matrix = torch.randn(size, size, device=device).to(towers.working_type(device))
    product = partial(torch.mm, matrix, matrix.T)
    if device == "cpu" and onednn.usable(matrix.dtype):
        product = partial(onednn.linear, matrix, onednn.pack(matrix), None)
    with torch_pool(core_count() if device == "cpu" else 1, 1, "peak") as pool:

        def products() -> None:
            list(pool.map(lambda _: product().shape, range(count)))

        return 2 * count * size**3 / statistics.median(timed(device, products) for _ in range(5))


def busy_share(device: str, work: Callable[[], Any]) -> float:
    if device == "cpu":
        started, seconds = time.process_time(), timed(device, work)
        return (time.process_time() - started) / seconds / core_count()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds = timed(device, work)
    kernels = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    busy = reached = 0.0
    for start, end in sorted((one.time_range.start, one.time_range.end) for one in kernels):
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    return busy / 1e6 / seconds


def check(tower: towers.Tower) -> bool:
    device, few = tower.device, tower.files(1 if tower.device == "cpu" else 4)
    stock, ours, files = tower.stock(few), tower.ours(few), tower.files(2)
    if device != "cpu":
        files = tower.files(
            min(2000, 4 * round(_SECONDS / timed(device, partial(tower.stock, few))))
        )
    sides = [partial(side, files) for side in (tower.stock, tower.ours)]
    pairs = [(*(timed(device, side) for side in sides), matrix_peak(device)) for _ in range(_PAIRS)]
    _, seconds, peak = map(statistics.median, zip(*pairs, strict=True))
    rate = sum(tower.flops(tower.planned(data)[0]) for data in files) / seconds
    busy = busy_share(device, partial(tower.ours, files[:200]))
    tower.model.float()
    truth = tower.stock(few)
    errors = [float((one - truth).norm() / truth.norm()) for one in (ours, stock)]
    right = errors[0] <= 2 * errors[1] + 0.005
    print(
        f"{tower.name}: {len(files) / seconds:.2f} images a second; {rate / 1e9:,.0f} GFLOP/s, "
        f"{rate / peak:.0%} of the peak of {peak / 1e9:,.0f}; device busy {busy:.0%}; "
        f"{statistics.median(a / b for a, b, _ in pairs):.2f} times stock. Off float32 by "
        f"{errors[0]:.2%}, and stock by {errors[1]:.2%}: {'right' if right else 'WRONG'}.",
        flush=True,
    )
    return right


def cuda_tests() -> bool:
    """Each file alone, without the suite's own fixtures, which need the whole package."""
    tests, passed = _ROOT.glob("mm_assets_tests/**/test_*.py"), []
    for path in sorted(p.relative_to(_ROOT) for p in tests if "mark.cuda" in p.read_text()):
        try:
            importlib.import_module("pytest")
            for file in filter(
                lambda file: (_ROOT / file).exists(), (path.parent / "conftest.py", path)
            ):
                importlib.import_module(".".join(file.with_suffix("").parts))
        except ModuleNotFoundError as error:
            print(f"Skipped {path}, which needs {error.name}.", flush=True)
            continue
        options = ["-q", "-m", "cuda", f"--confcutdir={path.parent}", path]
        passed.append(subprocess.run([sys.executable, "-m", "pytest", *options], cwd=_ROOT))
    return not any(run.returncode for run in passed)


def main() -> None:
    parser = argparse.ArgumentParser("make gpu-check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["qwen", "smol", "tests"])
    parser.add_argument("--smol", metavar="CHECKPOINT", help="real weights for SmolVLM-256M")
    options, device = parser.parse_args(), "cuda:0" if torch.cuda.is_available() else "cpu"
    libraries = f"torch {torch.__version__}, transformers {transformers.__version__}"
    libraries += f"; {towers.working_type(device)}"
    print(f"{describe(device)}, {core_count()} cores; Python {sys.version.split()[0]}, {libraries}")
    torch.manual_seed(0)
    parts = {
        "qwen": lambda: check(towers.qwen(device)),
        "smol": lambda: check(towers.smol(device, options.smol)),
        "tests": cuda_tests,
    }
    passed = [parts[name]() for name in options.only or parts]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
