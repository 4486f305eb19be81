"""The peak memory of whole builds of large files and hostile small ones, over a small build's."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from mm_assets_tests.kit.chats import MODELS, said
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.project import COMMAND

_PICTURES = 100
_SENTENCE = "The maze has a green start and a red goal, and the path leads up and then left. "


def _array(folder: Path, rows: int, row_bytes: int) -> None:
    for number in range(_PICTURES):
        (folder / f"{number}.png").write_bytes(png(number))
    reply = _SENTENCE * ((row_bytes - 150) // len(_SENTENCE))
    with (folder / "rows.json").open("w") as file:
        for number in range(rows):
            row = said(f"<image>Question {number}?", reply, image=f"{number % _PICTURES}.png")
            file.write(("," if number else "[") + json.dumps(row))
        file.write("]")


def _transparent(folder: Path) -> None:
    for shade in (0, 1):
        Image.new("RGBA", (14_000, 14_000), (shade, 0, 0, 0)).save(folder / f"{shade}.png")
    rows = [said("<image>", "Nothing.", image=f"{shade}.png") for shade in (0, 1)]
    (folder / "rows.json").write_text(json.dumps(rows))


def _dictionary(folder: Path) -> None:
    cells = pa.DictionaryArray.from_arrays([0] * 40 + [1], ["a" * 50_000_000, "Short."])
    table = pa.table({"question": ["Why?"] * 41, "answer": cells})
    pq.write_table(table, folder / "rows.parquet", compression="zstd", store_schema=False)


_CASES: dict[str, Callable[[Path], None]] = {
    "small": lambda folder: _array(folder, 1000, 1600),
    "short-rows": lambda folder: _array(folder, 665_000, 1600),
    "transparent": _transparent,
    "dictionary": _dictionary,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_CASES), default=list(_CASES))
    parser.add_argument(
        "--model", default=str(MODELS / "qwen3_vl"), help="An absolute path or Hub id."
    )
    options = parser.parse_args()
    base = 0
    for name in dict.fromkeys(["small", *options.only]):
        with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
            source = Path(scratch, "source")
            source.mkdir()
            # In a process of its own, since a child's peak starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(_write, name, source).result()
            size = sum(file.stat().st_size for file in source.iterdir())
            command = [*COMMAND, "build", "--json", "--source", source, "--model", options.model]
            started = time.monotonic()
            build = subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE)
            peak, result = _peak_bytes(build), json.load(build.stdout)
        base = base or peak
        print(
            f"{name}: {size / 1e6:,.1f} MB, {result['rows']:,} samples in {result['partitions']} "
            f"partitions, {time.monotonic() - started:.0f} s, peak {peak / 1e9:.2f} GB "
            f"({peak / base:.2f} times the small build's)",
            flush=True,
        )


def _peak_bytes(build: subprocess.Popen) -> int:
    """Its own exact peak, or the highest sampled sum with its workers'."""
    peak, process = 0, psutil.Process(build.pid)
    while not (ended := os.wait4(build.pid, os.WNOHANG))[0]:
        with suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children())))
        time.sleep(0.2)
    return max(peak, ended[2].ru_maxrss * 1024)


def _write(name: str, folder: Path) -> None:
    _CASES[name](folder)


if __name__ == "__main__":
    main()
