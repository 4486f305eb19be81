"""Rows a second for short text, and pictures a second, as whole processes from an empty store."""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks.chats import downloaded, write_rows
from benchmarks.encoding.builds import run_module
from mm_assets.store.releases import readable_current
from mm_assets.store.store import Store
from mm_assets.threads import core_count
from mm_assets_tests.kit.checkpoints import edit_json, write_qwen3_vl


def _compare(folder: Path, model: str, count: int, pairs: int, pictures: bool) -> None:
    source, out, rounds = folder / "source", folder / "out", []
    write_rows(source, count, pictures)
    command = "benchmarks.feeding.null_tower" if pictures else "mm_assets"
    options = ["--source", source, "--model", model, "--store", out, "--set=device=cpu", "--json"]
    for _ in range(pairs):
        ours = run_module(command, "build", *options, folder=folder)
        store = Store(out)
        built = readable_current(store)[1].partition_receipts.values()
        tokens, encoding = (
            sum(store.receipt(stage, keys[stage]).summary[name] for keys in built)
            for stage, name in (("tokenized_rows", "tokens"), ("encoded_cache", "model_seconds"))
        )
        shutil.rmtree(out)
        plain = run_module("benchmarks.feeding.plain", source, model, out)
        shutil.rmtree(out)
        if tokens != int(plain.printed):
            raise RuntimeError(f"We made {tokens:,} tokens, and the plain way {plain.printed}")
        rounds.append((ours.seconds, plain.seconds))
        fed = f"; the tower is fed {count / encoding:.0f} a second" if pictures else ""
        print(f"  {ours.seconds:.0f} s; datasets.map {plain.seconds:.0f} s{fed}", flush=True)
    ours_rate, plain_rate = (count / statistics.median(side) for side in zip(*rounds, strict=True))
    noun, ratio = "pictures" if pictures else "rows", statistics.median(b / a for a, b in rounds)
    print(f"{count:,} {noun} on {core_count()} cores: {ours_rate:,.0f} a second", end="; ")
    print(f"datasets.map {plain_rate:,.0f}; {ratio:.2f} times", flush=True)


def _at_released_sizes(folder: Path, width: int) -> str:
    """A tiny checkpoint with four outputs, which leaves these pictures about their size."""

    def enlarge(config: dict) -> None:
        config["image_processor"]["size"] = {"shortest_edge": 256**2, "longest_edge": 4096**2}

    edit_json(write_qwen3_vl(folder / "model", width=width) / "processor_config.json", enlarge)
    return str(folder / "model")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.feeding", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="0 leaves text out.")
    parser.add_argument("--pictures", type=int, default=5000, help="0 leaves pictures out.")
    parser.add_argument("--width", type=int, default=32, help="2048 stores 4.9 MB a picture.")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="For text.")
    options = parser.parse_args()
    for count, pictures in ((options.pictures, True), (options.rows, False)):
        with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
            if count:
                folder = Path(scratch)
                if pictures:
                    model = _at_released_sizes(folder, options.width)
                else:
                    model = downloaded(options.model)
                _compare(folder, model, count, options.pairs, pictures)


if __name__ == "__main__":
    main()
