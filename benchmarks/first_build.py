"""What a store's first build adds, over the time to load the model with transformers.

Each round times three whole processes: one that loads the stock processor and model, a build of one
picture into a new store, and a build of another picture of that size into the same store. The two
builds encode as much, so they differ by what is done once: to survey, hash and prove the model.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from PIL import Image, ImageOps

from benchmarks.chats import downloaded, write_rows
from benchmarks.encoding.builds import run_module
from benchmarks.figure import show


def _load(model: str) -> None:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    AutoProcessor.from_pretrained(model)
    AutoModelForImageTextToText.from_pretrained(model)


def _round(folder: Path, model: str) -> tuple[float, float]:
    source = folder / "source"
    options = ["--source", source, "--model", model, "--store", folder / "store", "--json"]

    def build() -> float:
        run = run_module("mm_assets", "build", *options, "--set=device=cpu", folder=folder)
        if not json.loads(run.printed)["images_encoded"]:
            raise RuntimeError("A build encoded nothing, so the two cannot be compared.")
        return run.seconds

    write_rows(source, 1, pictures=True)
    load = run_module("benchmarks.first_build", "--only-load", "--model", model).seconds
    first = build()
    ImageOps.invert(Image.open(source / "0.jpg")).save(source / "0.jpg")
    later = build()
    print(f"  loading {load:.1f} s; first build {first:.1f} s; later {later:.1f} s", flush=True)
    return first - later, load


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.first_build", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--only-load", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only_load:
        _load(options.model)
        return
    model, pairs = downloaded(options.model), []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
            pairs.append(_round(Path(scratch), model))
    added, load = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(one / other for one, other in pairs)
    work = f"What a store's first build adds, with {Path(options.model).name}"
    other = f"loading the model: {load:.3g} s"
    show(work, f"{added:.3g} s", other, f"{ratio:.2f} times as long", len(pairs))


if __name__ == "__main__":
    main()
