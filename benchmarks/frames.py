"""How a build's CPU time grows with near-identical pictures, as frames of one scene are.

python -m benchmarks.frames [--pictures 300] [--pairs 3] [--way named]

Each pair builds N pictures and then ten times as many, from an empty store, with a tiny model.
One picture in twenty is held out: by a file's name, by an evaluation set, or by the draw. The
builds are whole, with the checks and the report, and run in this process after one that is not
timed, so that no import flatters the ratio. Ten times the CPU is linear.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mm_assets.building import build
from mm_assets_tests.kit.chats import Chats, said

WAYS = ("named", "eval_sets", "drawn")
_SIDE = 128


def frame(number: int, moving: bool = False) -> Image.Image:
    """One scene under a camera's noise. Where something is `moving`, no frame is a copy."""
    scene = np.random.default_rng(0).integers(64, 192, (6, 6, 3), dtype=np.uint8)
    pixels = np.asarray(Image.fromarray(scene).resize((_SIDE, _SIDE))).astype(np.int16)
    pixels += np.random.default_rng(number + 1).integers(-3, 4, (_SIDE, _SIDE, 1))
    if moving:
        top, left = (4 + 2 * place for place in divmod(number, 60))
        pixels[top : top + 2, left : left + 2] -= 60
    return Image.fromarray(pixels.astype(np.uint8))


def write_frames(chats: Chats, count: int, way: str, moving: bool = False) -> dict[str, Any]:
    """Returns the settings that hold a twentieth out in that way."""
    rows, apart = [], chats.folder / "evaluation" if way == "eval_sets" else chats.source
    apart.mkdir(exist_ok=True)
    for number in range(count):
        frame(number, moving).save((chats.source if number % 20 else apart) / f"f{number}.png")
        rows.append(said(f"<image>What happens at {number}?", "Little.", images=[f"f{number}.png"]))
    if way != "drawn":
        (apart / "test.json").write_text(json.dumps(rows[::20]))
        del rows[::20]
    chats.write("rows.jsonl", rows)
    if way == "eval_sets":  # A release needs a row that stays.
        chats.write("more.jsonl", [said("Why?", "So.")])
        return {"eval_sets": [str(apart)], "test_fraction": 0, "validation_fraction": 0}
    return {"test_fraction": 0.05, "validation_fraction": 0}


def _cpu_seconds(chats: Chats, settings: dict[str, Any]) -> float:
    before = sum(os.times()[:4])
    build(lambda: chats.resolved(**settings))
    seconds = sum(os.times()[:4]) - before
    shutil.rmtree(chats.store)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.frames", description=__doc__)
    parser.add_argument("--pictures", type=int, default=300)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--way", choices=WAYS, action="append")
    parser.add_argument("--moving", action="store_true", help="Frames are alike, but no copies.")
    options = parser.parse_args()
    counts = options.pictures, 10 * options.pictures
    for number, way in enumerate(options.way or WAYS):
        with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
            sides = [
                (chats := Chats(Path(scratch, str(n))), write_frames(chats, n, way, options.moving))
                for n in counts
            ]
            if not number:
                _cpu_seconds(*sides[0])
            rounds = [[_cpu_seconds(*side) for side in sides] for _ in range(options.pairs)]
        few, many = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{way}: {counts[0]:,} pictures take {few:.1f} s of CPU, and {counts[1]:,} take "
            f"{many:.1f} s: {statistics.median(b / a for a, b in rounds):.1f} times",
            flush=True,
        )


if __name__ == "__main__":
    main()
