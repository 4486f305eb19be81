"""Rows as a program holds them, and `build` with a tiny model."""

import io
from pathlib import Path

from PIL import Image

import mm_assets
from mm_assets_tests.kit.chats import MODELS
from mm_assets_tests.kit.corpus import png

MODEL = MODELS / "qwen3_vl"
NOTHING_DRAWN = {"test_fraction": 0, "validation_fraction": 0}


def build(source=None, **settings):
    usual = {"model": MODEL, "store": "cache", "device": "cpu", "quiet": True, **NOTHING_DRAWN}
    return mm_assets.build(source, **usual | settings)


def image(seed):
    return Image.open(io.BytesIO(png(seed))).copy()


def row(seed, **changes):
    texts = {"question": f"What is in figure {seed}?", "answer": f"Pattern {seed}."}
    return {**texts, "image": image(seed), "seed": seed} | changes


def seeds(result, split="all"):
    cache = mm_assets.open_cache(result, split)
    return [cache[index]["metadata"]["seed"] for index in range(len(cache))]


def stored_files(store="cache"):
    return sorted(Path(store, "source").rglob("*.parquet"))
