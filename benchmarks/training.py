"""A SmolVLM training step from the cache, against the same step from pixels.

    python -m benchmarks.training [--source DIR] [--rows N] [--split-rows N]

Both sides train the language model alone, with AdamW under bfloat16 autocast, on the same rows.
The pixel side runs the stock processor and the frozen tower without gradients. Its pictures are
already decoded, which favours it.
"""

import argparse
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from mm_assets import collate, model_inputs, open_cache
from mm_assets.demo.corpus import write_corpus
from mm_assets.pipeline.build import Build
from mm_assets.settings.resolution import flag_layer, merge

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def take_rows(source: Path, folder: Path, count: int) -> None:
    """The first row of the first shard of `count` configs, of those that need no overlay."""
    configs = sorted(path for path in source.iterdir() if "Graph Algorithms" not in path.name)
    for config in configs[:count]:
        first = next(pq.ParquetFile(min(config.glob("*.parquet"))).iter_batches(1))
        (folder / config.name).mkdir(parents=True)
        with pq.ParquetWriter(folder / config.name / "row.parquet", first.schema) as writer:
            writer.write(first)


def measure(source: Path, store: Path, splitting: bool) -> None:
    flags = {"source": str(source), "store": str(store), "model": MODEL, "device": "cpu"}
    resolved = merge([flag_layer({**flags, "image_splitting": splitting})], None)
    with Build(resolved, str(uuid.uuid4())) as build:
        build.run_all()
    cache = open_cache(store, split=None)
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=splitting)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).train()
    for frozen in (model.model.vision_model, model.model.connector):
        frozen.requires_grad_(False).eval()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step(inputs: dict[str, Any]) -> None:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**inputs, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def both_ways(index: int) -> np.ndarray:
        item = cache[index]
        pictures = cache.images(item)
        turns = [{"role": role, "content": events} for role, events in item["trajectory"].items()]
        times = [time.perf_counter()]
        step(model_inputs(model, *collate([cache[index]], cache.pad_token_id)))
        times.append(time.perf_counter())
        text = processor.apply_chat_template(turns)
        live = processor(text=text, images=pictures, return_tensors="pt")
        step({**live, "labels": item["labels"][None]})
        return np.diff([*times, time.perf_counter()])

    both_ways(int(cache.lengths.argmin()))  # warms both sides up
    seconds = np.sum([both_ways(index) for index in range(len(cache))], axis=0)
    cached, pixels = seconds / len(cache)
    print(
        f"image_splitting={splitting}: {len(cache)} rows of {cache.lengths.mean():.0f} tokens and "
        f"{cache.manifest['images'].mean():.1f} images; a step takes {cached:.2f} s from the cache "
        f"and {pixels:.2f} s from pixels: {pixels / cached:.2f} times as fast"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="A training step from the cache and from pixels.")
    parser.add_argument("--source", type=Path, help="Zebra-CoT's folder; the demo's by default")
    parser.add_argument("--rows", type=int, default=5)
    parser.add_argument("--split-rows", type=int, default=0, help="rows with image_splitting: slow")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = options.source or write_corpus(folder / "demo").source
        for splitting, rows in ((False, options.rows), (True, options.split_rows)):
            if rows:
                take_rows(source, folder / f"rows-{splitting}", rows)
                measure(folder / f"rows-{splitting}", folder / f"store-{splitting}", splitting)


if __name__ == "__main__":
    main()
