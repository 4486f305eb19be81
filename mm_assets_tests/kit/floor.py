"""Losses from a cache and from pixels, under the oldest transformers that takes features.

The cache is built here. The losses are worked out by this file as a script, in another process.
"""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import transformers

from mm_assets import collate, collate_packed, model_inputs, open_cache

ROOT = Path(__file__).parents[2]
FLOOR = ROOT / ".venv/floor"


def prepare(trial, packed=False):
    pixels = [
        {name: one for name, one in inputs.items() if isinstance(one, torch.Tensor)}
        for inputs in trial.stock
    ]
    saved = {"model": str(trial.chats.model), "pixels": pixels, "packed": packed}
    torch.save(saved, trial.chats.folder / "saved.pt")
    return trial.chats.folder


def faults_under_the_floor(folders):
    """For each folder that `prepare` has written, what went wrong, or else None."""
    paths = {"PYTHONPATH": f"{FLOOR}{os.pathsep}{ROOT}", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", __name__, *folders]
    printed = subprocess.check_output(command, env=os.environ | paths, text=True)
    version, *faults = map(json.loads, printed.splitlines())
    assert version == "5.19.0"
    return faults


@torch.no_grad()
def _compare(folder):
    saved, cache = torch.load(folder / "saved.pt"), open_cache(folder / "store", "all")
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        saved["model"], dtype=torch.float32
    )
    cache.verify(tokenizer=transformers.AutoTokenizer.from_pretrained(saved["model"]), model=model)
    items = sorted(cache, key=lambda item: item["source"]["row"])
    counts = [int((item["labels"][1:] != -100).sum()) for item in items]
    each = [
        model(**pixels, labels=item["labels"][None], use_cache=False).loss.item()
        for item, pixels in zip(items, saved["pixels"], strict=True)
    ]

    def cached(batch, codes):
        return model(**model_inputs(model, batch, codes) | {"use_cache": False}).loss.item()

    batch, codes = collate(items, cache.pad_token_id)
    batches = [(batch, codes), collate_packed(items)] if saved["packed"] else [(batch, codes)]
    pixels = sum(count * loss for count, loss in zip(counts, each, strict=True)) / sum(counts)
    for loss in (cached(*one) for one in batches):
        assert abs(loss - pixels) < 2e-5 * pixels, f"the loss is {loss}, and from pixels {pixels}"
    wrong = cached(batch, codes.map(torch.neg))
    assert abs(wrong - pixels) > 2e-5 * pixels, "wrong features give the same loss"


if __name__ == "__main__":
    warnings.filterwarnings("error", message=".*cannot be compared")
    transformers.logging.disable_progress_bar()
    print(json.dumps(transformers.__version__))
    for name in sys.argv[1:]:
        try:
            print(json.dumps(_compare(Path(name))))
        except Exception as error:
            print(json.dumps(repr(error)))
