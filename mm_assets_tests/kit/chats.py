"""Ordinary fine-tuning rows, and what transformers alone makes of them."""

import io
import json
from pathlib import Path

from PIL import Image

from mm_assets import open_cache
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.project import Project
from mm_assets_tests.kit.tiny.templates import as_taught

MODELS = Path(__file__).parents[1] / "frozen/format-1/models"
"""Tiny checkpoints that are on disk already."""


def said(*texts, **fields):
    """A row in which the user and the assistant take turns."""
    roles = ("user", "assistant")
    return {
        "messages": [{"role": roles[n % 2], "content": t} for n, t in enumerate(texts)],
        **fields,
    }


class Chats(Project):
    """Its source has the pictures `0.png` to `3.png`, in four sizes."""

    def __init__(self, folder, model=MODELS / "qwen3_vl"):
        super().__init__(folder, model)
        self.source.mkdir(parents=True, exist_ok=True)
        for number, size in enumerate([(150, 70), (60, 100), (64, 64), (300, 210)]):
            (self.source / f"{number}.png").write_bytes(png(number, size))

    def write(self, shard, rows):
        path = self.source / shard
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = "".join(f"{json.dumps(row)}\n" for row in rows)
        path.write_text(lines if shard.endswith("jsonl") else json.dumps(rows, indent=1))
        return self

    def cache(self, **settings):
        self.result = self.build(**settings)
        return open_cache(self.store, "all")

    def picture(self, name):
        return Image.open(io.BytesIO((self.source / name).read_bytes()))


def stock(processor, messages, **options):
    """`messages` are (role, part, ...), where a part is a text or a Pillow picture."""
    chat = [
        {
            "role": role,
            "content": [
                {"type": "text", "text": part}
                if isinstance(part, str)
                else {"type": "image", "image": part}
                for part in parts
            ],
        }
        for role, *parts in messages
    ]
    options.setdefault("chat_template", as_taught(processor.chat_template))
    return processor.apply_chat_template(
        chat, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def taught_runs(tokenizer, labels):
    """The text of each run of labels."""
    runs, last = [], -100
    for label in labels.tolist():
        if label != -100:
            runs[-1].append(label) if last != -100 else runs.append([label])
        last = label
    return [tokenizer.decode(run) for run in runs]


def warnings_of(result):
    return {warning["kind"]: warning["count"] for warning in result["warnings"]}
