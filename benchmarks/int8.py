"""What storing features as int8 changes in a real model's loss and greedy answers."""

import argparse
import tempfile
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText

from mm_assets import collate, model_inputs, open_cache
from mm_assets.building import build
from mm_assets.settings.resolution import resolve


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.int8", description=__doc__)
    parser.add_argument("--source", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--set", nargs="*", default=[], metavar="NAME=VALUE")
    parser.add_argument("--rows", type=int, default=40, help="How many rows with pictures.")
    parser.add_argument("--tokens", type=int, default=24, help="The longest answer.")
    options = parser.parse_args()
    settings = dict(one.split("=", 1) for one in options.set)
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as store:
        measured = []
        for dtype in ("bfloat16", "int8"):
            given = {"source": options.source, "model": options.model, "store": store}
            resolved = resolve({**settings, **given, "feature_dtype": dtype})
            result = build(lambda resolved=resolved: resolved, history=False)
            cache = open_cache(store, "all")
            items = [item for item in cache if item["image_roles"]][: options.rows]
            size = sum(item["visual_codes_packed"].numel() for item in items)
            rows = [_measure(model, item, cache.pad_token_id, options.tokens) for item in items]
            measured.append((size, *zip(*rows, strict=True)))
            print(f"{dtype}: {result['images_encoded']} pictures encoded", flush=True)
    (size, losses, answers), (small, new_losses, new_answers) = measured
    moved = np.subtract(new_losses, losses)
    same = sum(old == new for old, new in zip(answers, new_answers, strict=True))
    print(
        f"{len(losses)} rows, int8 in {small / size:.1%} of the bytes. Mean loss "
        f"{np.mean(losses):.4f} to {np.mean(new_losses):.4f}; a row's moves by "
        f"{np.abs(moved).mean():.4f} on average and {np.abs(moved).max():.4f} at most. "
        f"{same} greedy answers are the same."
    )


@torch.inference_mode()
def _measure(model: Any, item: dict[str, Any], pad: int, tokens: int) -> tuple[float, list[int]]:
    """The answer is to the last taught turn."""
    batch, codes = collate([item], pad)
    inputs = model_inputs(model, batch, codes)
    loss = model(**inputs, use_cache=False).loss.item()
    start = item["reply_spans"][-1][0]
    prompt = {n: v[:, :start] if n.endswith(("_ids", "_mask")) else v for n, v in inputs.items()}
    del prompt["labels"]
    return loss, model.generate(**prompt, do_sample=False, max_new_tokens=tokens)[
        0, start:
    ].tolist()


if __name__ == "__main__":
    main()
