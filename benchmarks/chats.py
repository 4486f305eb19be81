"""A JSON Lines file of short chats, each with a picture of its own or none."""

import json
import random
from pathlib import Path

import numpy as np
from PIL import Image

_TEXT = (
    "the a of and to in is that it was for on are with as his they at be this from have or by one "
    "had not but what all were when we there can an your which their said picture question answer"
)
_SIZE = (640, 480)


def write_rows(source: Path, count: int, pictures: bool) -> None:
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


def downloaded(model: str) -> str:
    from huggingface_hub import snapshot_download

    return model if Path(model).is_dir() else snapshot_download(model, ignore_patterns="onnx/*")
