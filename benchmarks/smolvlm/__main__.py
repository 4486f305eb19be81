"""Whole processes, in turns. A store needs its proof only once, so that is timed apart."""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.chats import downloaded, write_rows
from benchmarks.encoding.builds import run_module
from mm_assets import open_cache


def _compare(folder: Path, model: str, count: int, rounds: int) -> None:
    def build(source: Path, store: Path) -> float:
        options = ["--source", source, "--model", model, "--store", store, "--set=device=cpu"]
        return run_module("mm_assets", "build", *options, folder=folder).seconds

    source, proved, times = folder / "source", folder / "proved", []
    write_rows(source, count, pictures=True)
    write_rows(folder / "text", 1, pictures=False)
    print(f"A first build of one text row, with the proof: {build(folder / 'text', proved):.0f} s")
    for number in range(rounds):
        store = shutil.copytree(proved, folder / f"store-{number}")
        seconds = [build(source, store)]
        ids = [item["input_ids"].tolist() for item in open_cache(store)]
        for way in ("loop", "map"):
            out = folder / f"{way}-{number}.parquet"
            seconds.append(run_module("benchmarks.smolvlm.plain", way, source, model, out).seconds)
            if pq.read_table(out)["input_ids"].to_pylist() != ids:
                raise RuntimeError(f"The plain {way} made other ids than we did")
        times.append(seconds)
        print("  {:.0f} s; plain {:.0f} s; datasets.map {:.0f} s".format(*seconds), flush=True)
    gains = (statistics.median(one[side] / one[0] for one in times) for side in (1, 2))
    print("{} pictures: {:.2f} times the script, {:.2f} times datasets.map".format(count, *gains))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.smolvlm", description=__doc__)
    parser.add_argument("--pictures", type=int, default=6, help="Each makes 13 tiles.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
        _compare(Path(scratch), downloaded(options.model), options.pictures, options.rounds)


if __name__ == "__main__":
    main()
