"""Whole processes, in turns.

A store needs its proof, its digests of the weights and a new Dagster history only once, so those
are timed apart. The plain ways compute in bfloat16, which is fair only on a CPU that has it.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image, ImageOps

from benchmarks.chats import downloaded, write_rows
from benchmarks.encoding.builds import run_module
from benchmarks.figure import show_speed
from mm_assets import open_cache

_WAYS = {"loop": "a plain script", "map": "`datasets.map`"}


def _compare(folder: Path, model: str, count: int, rounds: int, ways: list[str]) -> None:
    name, model = Path(model).name, downloaded(model)

    def build(source: Path, store: Path) -> float:
        options = ["--source", source, "--model", model, "--store", store, "--set=device=cpu"]
        return run_module("mm_assets", "build", *options, folder=folder).seconds

    source, proved, times = folder / "source", folder / "proved", []
    write_rows(source, count, pictures=True)
    write_rows(other := folder / "other", 1, pictures=True)
    ImageOps.invert(Image.open(other / "0.jpg")).save(other / "0.jpg")
    print(f"A first build of another picture, with the proof: {build(other, proved):.0f} s")
    for number in range(rounds):
        store = shutil.copytree(proved, folder / f"store-{number}")
        seconds = [build(source, store)]
        ids = [item["input_ids"].tolist() for item in open_cache(store, "all")]
        for way in ways:
            out = folder / f"{way}-{number}.parquet"
            seconds.append(run_module("benchmarks.smolvlm.plain", way, source, model, out).seconds)
            if pq.read_table(out)["input_ids"].to_pylist() != ids:
                raise RuntimeError(f"The plain {way} made other ids than we did")
        times.append(seconds)
        others = (f"{way} {one:.1f} s" for way, one in zip(ways, seconds[1:], strict=True))
        print(f"  {seconds[0]:.1f} s", *others, sep="; ", flush=True)
    work = f"Building {count} images of 13 tiles each, with {name}"
    for side, way in enumerate(ways, 1):
        show_speed(work, _WAYS[way], [(one[0], one[side]) for one in times])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.smolvlm", description=__doc__)
    parser.add_argument("--pictures", type=int, default=12, help="Each makes 13 tiles.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--ways", nargs="+", choices=list(_WAYS), default=["loop"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
        _compare(Path(scratch), options.model, options.pictures, options.rounds, options.ways)


if __name__ == "__main__":
    main()
