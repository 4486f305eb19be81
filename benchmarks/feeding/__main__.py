"""Rows a second for short text, and pictures a second, as whole processes from an empty store."""

import argparse
import json
import random
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.encoding.builds import run_module
from mm_assets.store.releases import readable_current
from mm_assets.store.store import Store
from mm_assets.threads import core_count
from mm_assets_tests.kit.chats import MODELS
from mm_assets_tests.kit.checkpoints import edit_json

_TEXT = (
    "the a of and to in is that it was for on are with as his they at be this from have or by one "
    "had not but what all were when we there can an your which their said picture question answer"
)
_SIZE = (640, 480)


def _write_rows(source: Path, count: int, pictures: bool) -> None:
    source.mkdir()
    vocabulary = _TEXT.split()
    words, noise = random.Random(0), np.random.default_rng(0)
    with (source / "rows.jsonl").open("w") as file:
        for number in range(count):
            asked, reply = (" ".join(words.choices(vocabulary, k=k)) for k in (15, 25))
            turns = {"user": f"{'<image>' * pictures}{number}. {asked}?", "assistant": f"{reply}."}
            row: dict = {"messages": [{"role": r, "content": text} for r, text in turns.items()]}
            if pictures:
                row["image"] = f"{number}.jpg"
                rough = Image.fromarray(noise.integers(256, size=(60, 80, 3), dtype=np.uint8))
                rough.resize(_SIZE, Image.Resampling.BICUBIC).save(source / row["image"])
            file.write(json.dumps(row) + "\n")


def _compare(folder: Path, model: str, count: int, pairs: int, pictures: bool) -> None:
    source, out, rounds = folder / "source", folder / "out", []
    _write_rows(source, count, pictures)
    command = "benchmarks.feeding.null_tower" if pictures else "mm_assets"
    options = ["--source", source, "--model", model, "--store", out, "--set=device=cpu", "--json"]
    for _ in range(pairs):
        ours = run_module(command, "build", *options, folder=folder)
        store = Store(out)
        _, provenance = readable_current(store)
        tokens = sum(
            store.receipt("tokenized_rows", keys["tokenized_rows"]).summary["tokens"]
            for keys in provenance.shard_receipts.values()
        )
        shutil.rmtree(out)
        plain = run_module("benchmarks.feeding.plain", source, model, out)
        shutil.rmtree(out)
        if tokens != int(plain.printed):
            raise RuntimeError(f"We made {tokens:,} tokens, and the plain way {plain.printed}")
        rounds.append((ours.seconds, plain.seconds))
        print(f"  {ours.seconds:.0f} s; datasets.map {plain.seconds:.0f} s", flush=True)
    ours_rate, plain_rate = (count / statistics.median(side) for side in zip(*rounds, strict=True))
    noun, ratio = "pictures" if pictures else "rows", statistics.median(b / a for a, b in rounds)
    print(f"{count:,} {noun} on {core_count()} cores: {ours_rate:,.0f} a second", end="; ")
    print(f"datasets.map {plain_rate:,.0f}; {ratio:.2f} times", flush=True)


def _at_released_sizes(folder: Path) -> str:
    """The tiny checkpoint, which then leaves these pictures about as large as they are."""

    def enlarge(config: dict) -> None:
        config["image_processor"]["size"] = {"shortest_edge": 256**2, "longest_edge": 4096**2}

    edit_json(
        shutil.copytree(MODELS / "qwen3_vl", folder / "model") / "processor_config.json", enlarge
    )
    return str(folder / "model")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.feeding", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="0 leaves text out.")
    parser.add_argument("--pictures", type=int, default=5000, help="0 leaves pictures out.")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="For text.")
    options = parser.parse_args()
    for count, pictures in ((options.pictures, True), (options.rows, False)):
        with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
            if count:
                folder = Path(scratch)
                model = _at_released_sizes(folder) if pictures else _downloaded(options.model)
                _compare(folder, model, count, options.pairs, pictures)


def _downloaded(model: str) -> str:
    from huggingface_hub import snapshot_download

    return model if Path(model).is_dir() else snapshot_download(model, ignore_patterns="onnx/*")


if __name__ == "__main__":
    main()
