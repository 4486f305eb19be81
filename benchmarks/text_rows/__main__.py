"""Rows a second for short chats of real prose, beside `datasets.map` on the same cores.

Each side is a whole process, from an empty folder to the last file. Ours also validates, splits,
publishes and checks a release. The figure is the median of alternating pairs. Both sides must make
the same number of tokens.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks.chats import downloaded
from benchmarks.encoding.builds import run_module
from benchmarks.figure import show_speed
from benchmarks.text_rows.prose import sentences, write_chats
from mm_assets.store.releases import readable_current
from mm_assets.store.store import Store


def _pair(source: Path, model: str, out: Path) -> tuple[float, float]:
    options = ["--source", source, "--model", model, "--store", out, "--set=device=cpu", "--json"]
    ours = run_module("mm_assets", "build", *options, folder=out.parent)
    store = Store(out)
    keys = (one["tokenized_rows"] for one in readable_current(store)[1].partition_receipts.values())
    tokens = sum(store.receipt("tokenized_rows", key).summary["tokens"] for key in keys)
    shutil.rmtree(out)
    plain = run_module("benchmarks.text_rows.plain", source, model, out)
    shutil.rmtree(out)
    if tokens != int(plain.printed):
        raise RuntimeError(f"We made {tokens:,} tokens, and the plain way {plain.printed}")
    print(f"  {ours.seconds:.1f} s; datasets.map {plain.seconds:.1f} s", flush=True)
    return ours.seconds, plain.seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.text_rows", description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--text", type=Path, help="A folder of .txt files, in place of docstrings.")
    options = parser.parse_args()
    model, prose, count = downloaded(options.model), sentences(options.text), options.rows
    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
        write_chats(source := Path(scratch, "rows.jsonl"), count, prose)
        print(f"{len(prose):,} sentences; {source.stat().st_size // count} bytes a row", flush=True)
        pairs = [_pair(source, model, Path(scratch, "out")) for _ in range(options.pairs)]
    show_speed(f"Building {count:,} short chats with no image", "`datasets.map`", pairs)


if __name__ == "__main__":
    main()
