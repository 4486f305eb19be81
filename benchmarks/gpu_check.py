"""Holds full-size random towers to transformers on a GPU and times them, then whole builds and
training steps, and runs the CUDA tests. It prints the lines for docs/performance.md.

It needs no network and no Dagster, and skips a part whose libraries are missing. Without a GPU it
does the same on the CPU, with few pictures, and builds and trains tiny models.
"""

import argparse
import gc
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A trainer would spread over all that it sees.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

import torch
import transformers
from packaging.version import Version

from benchmarks import towers
from mm_assets.encoders.cpu import onednn
from mm_assets.encoders.running.devices import describe
from mm_assets.encoders.running.pools import torch_pool
from mm_assets.threads import core_count

_ROOT = Path(__file__).parents[1]
_SUITE = "mm_assets_tests.conftest"
_PAIRS = 3
_SECONDS = 4
"""Of stock's work in each pair, on a GPU."""
_LAST_START = 7 * 60
"""On a GPU no part starts later, so that the whole takes about eight minutes at most."""


def timed(device: str, work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter() - started


def matrix_peak(device: str, small: bool) -> float:
    """FLOP/s of large products. On a CPU each core has its own, with packed weights."""
    size, count = (2048, 4 * core_count()) if device == "cpu" else (8192, 20)
    size //= 4 if small else 1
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


def check(tower: towers.Tower, small: bool) -> bool:
    device, few = tower.device, tower.files(1 if tower.device == "cpu" else 4)
    stock, files = tower.stock(few), tower.files(2)
    tower.ours(files if device == "cpu" else few)  # Its trials, after which it takes shortcuts.
    ours = tower.ours(few)
    if device != "cpu":
        rounds = max(2, round(_SECONDS / timed(device, partial(tower.stock, few))))
        files = tower.files(min(2000, len(few) * rounds))
    sides = [partial(side, files) for side in (tower.stock, tower.ours)]
    pairs = [
        (*(timed(device, side) for side in sides), matrix_peak(device, small))
        for _ in range(1 if small else _PAIRS)
    ]
    _, seconds, peak = map(statistics.median, zip(*pairs, strict=True))
    rate = sum(tower.flops(tower.planned(data)[0]) for data in files) / seconds
    busy = busy_share(device, partial(tower.ours, files[:32]))
    tower.model.float()
    right, verdict = towers.verdict(ours, stock, tower.stock(few))
    print(
        f"{tower.name}: {len(files) / seconds:.2f} images a second; {rate / 1e9:,.0f} GFLOP/s, "
        f"{rate / peak:.0%} of the peak of {peak / 1e9:,.0f}; device busy {busy:.0%}; "
        f"{statistics.median(a / b for a, b, _ in pairs):.2f} times stock. {verdict}",
        flush=True,
    )
    return right


def whole_build(model_type: str, device: str, trains: bool, small: bool) -> bool:
    if Version(transformers.__version__) < Version("5.27"):
        raise ModuleNotFoundError(name="transformers 5.27")
    from benchmarks import whole

    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
        project = whole.Project(model_type, device, Path(scratch))
        built = whole.check_build(project, matrix_peak(device, small))
        return built & (not trains or attempt("steps", partial(whole.check_steps, project)))


def cuda_tests() -> bool:
    """Where the suite's own fixtures cannot be imported, it runs each file that needs none."""
    importlib.import_module("pytest")
    tests = _ROOT.glob("mm_assets_tests/**/test_*.py")
    paths = sorted(path.relative_to(_ROOT) for path in tests if "mark.cuda" in path.read_text())

    def run(*options: str | Path) -> bool:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", *options]
        return not subprocess.run(command, cwd=_ROOT).returncode

    def alone(path: Path) -> bool:
        for file in (path.parent / "conftest.py", path):
            if (_ROOT / file).exists():
                importlib.import_module(".".join(file.with_suffix("").parts))
        if "tiny" in (_ROOT / path).read_text():  # A fixture of the suite's.
            importlib.import_module(_SUITE)
        return run(f"--confcutdir={path.parent}", path)

    try:
        importlib.import_module(_SUITE)
    except ModuleNotFoundError:
        return all([attempt(str(path), partial(alone, path)) for path in paths])  # noqa: C419
    return run(*paths)


def attempt(name: str, part: Callable[[], bool]) -> bool:
    """A part that fails does not cost the others their time on the GPU."""
    try:
        return part()
    except ModuleNotFoundError as error:
        print(f"Skipped {name}, which needs {error.name}.", flush=True)
        return True
    except Exception:
        traceback.print_exc()
        print(f"FAILED: {name}.", flush=True)
        return False
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def main() -> None:
    started, device = time.monotonic(), "cuda:0" if torch.cuda.is_available() else "cpu"
    parts = {
        "qwen": lambda: check(towers.qwen(device, options.small), options.small),
        "qwen2.5": lambda: check(towers.qwen2_5(device, options.small), options.small),
        "smol": lambda: check(towers.smol(device, options.smol, options.small), options.small),
        "qwen2.5-build": lambda: whole_build(
            "qwen2_5_vl", device, trains=True, small=options.small
        ),
        "qwen-build": lambda: whole_build("qwen3_vl", device, trains=False, small=options.small),
        "tests": cuda_tests,
    }
    parser = argparse.ArgumentParser("make gpu-check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts)
    parser.add_argument("--smol", metavar="CHECKPOINT", help="real weights for SmolVLM-256M")
    parser.add_argument("--small", action="store_true", help="a rehearsal, with shallow towers")
    options = parser.parse_args()
    libraries = f"torch {torch.__version__}, transformers {transformers.__version__}"
    libraries += f"; {towers.working_type(device)}"
    print(f"{describe(device)}, {core_count()} cores; Python {sys.version.split()[0]}, {libraries}")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    passed = True
    for name in options.only or parts:
        if device != "cpu" and time.monotonic() - started > _LAST_START:
            print(f"No time was left for {name}. Run it with --only {name}.")
            passed = False
        else:
            passed &= attempt(name, parts[name])
    print(f"{'Done' if passed else 'NOT PASSED'} in {time.monotonic() - started:.0f} s.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
