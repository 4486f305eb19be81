"""Measures the table of docs/performance.md in one run, and writes it into that page.

Each benchmark is a process of its own, and prints its rows among its other lines. The page changes
only once all of them have passed.
"""

import datetime
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.figure import HEAD
from mm_assets.encoders.running.devices import describe, working_precision
from mm_assets.threads import core_count

_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_RUNS = (
    "training --rows 1 --ways cache pixels",
    "grpo",
    "smolvlm",
    "feeding",
    "text_rows",
    "first_build",
    "reading",
    "browser",
)


def _rows(run: str) -> Iterator[str]:
    name, *options = run.split()
    command = [sys.executable, "-u", "-m", f"benchmarks.{name}", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            if line.startswith("| "):
                yield line.rstrip()
    if process.returncode:
        sys.exit(f"benchmarks.{name} failed, so {_PAGE.name} is unchanged.")


def _machine() -> str:
    processor = describe("cpu").removeprefix("cpu (").removesuffix(")")
    has = "with" if working_precision("cpu", "bfloat16") == "bfloat16" else "without"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    return (
        f"Measured on {datetime.date.today()}, on {core_count()} cores of an {processor} {has} "
        f"bfloat16 and {psutil.virtual_memory().total / 2**30:.0f} GiB of memory,\n"
        f"under {libraries} and datasets {version('datasets')}."
    )


def main() -> None:
    rows = [row for run in _RUNS for row in _rows(run)]
    table = "\n".join([_machine(), "", HEAD, *rows])
    between = r"(?s)(?<=<!-- table -->\n).*(?=\n<!-- end -->)"
    _PAGE.write_text(re.sub(between, lambda _: table, _PAGE.read_text()))


if __name__ == "__main__":
    main()
