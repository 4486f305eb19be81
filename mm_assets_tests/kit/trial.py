"""Builds a cache of a few rows for a checkpoint, and gives the same rows through transformers."""

from functools import cache

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from mm_assets import collate, model_inputs
from mm_assets_tests.kit.chats import Chats, said, stock
from mm_assets_tests.kit.corpus import png

ROWS = [
    said("Count to three. ", "1, 2, 3."),
    said("<image>What is this?", "A maze.", images=["3.png"]),
    said(
        *("Compare <image> with <image>, please.", "They differ."),
        *("And this?<image>", "It is\n\nsquare."),
        images=["0.png", "1.png", "3.png"],
    ),
    said("Look: <image>", "Seen.", images=["1.png"]),
]
SAME_SIZE = {"4.png": "1.png", "5.png": "3.png"}
"""Other pictures of the same size. One pair tries the tower, and the next goes through together."""
WITH_SIZES_TWICE = [*ROWS, *(said("As large: <image>", "Another.", images=[n]) for n in SAME_SIZE)]


class Trial:
    def __init__(self, folder, model, rows=WITH_SIZES_TWICE, options=None, **settings):
        """`options` are for the stock processor."""
        self.chats = Chats(folder, model).write("rows.jsonl", rows)
        for seed, (name, like) in enumerate(SAME_SIZE.items(), 4):
            (self.chats.source / name).write_bytes(png(seed, self.chats.picture(like).size))
        self.settings = {"precision": "float32", "max_vision_patch_tokens": 2**16, **settings}
        self.cache = self.chats.cache(**self.settings)
        self.items = sorted(self.cache, key=lambda item: item["source"]["row"])
        assert len(self.items) == len(rows), self.cache.rejects.to_string()
        self.processor = AutoProcessor.from_pretrained(model, **options or {})
        self.model = AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32, use_kernels=False
        )
        self.stock = [stock(self.processor, self._messages(row)) for row in rows]

    def pixel_loss(self, numbers, of_row=None):
        """Each row goes through alone, and the mean is over all their labels."""
        taught = {n: int((self.items[n]["labels"][1:] != -100).sum()) for n in numbers}
        of_row = of_row or self._row_loss
        return sum(count * of_row(n) for n, count in taught.items()) / sum(taught.values())

    def _row_loss(self, number):
        labels = self.items[number]["labels"][None]
        return self.model(**self.stock[number], labels=labels, use_cache=False).loss

    def cached_loss(self, numbers, change=lambda codes: codes):
        batch, codes = collate([self.items[n] for n in numbers], self.cache.pad_token_id)
        return self.model(**model_inputs(self.model, batch, change(codes)), use_cache=False).loss

    def gradients(self, loss):
        self.model.zero_grad()
        loss.backward()
        return {n: w.grad.clone() for n, w in self.model.named_parameters() if w.grad is not None}

    def require_equal(self):
        """Alone, and in a padded batch of rows with none, one and several pictures."""
        for item, inputs in zip(self.items, self.stock, strict=True):
            assert item["input_ids"].tolist() == inputs["input_ids"][0].tolist(), "ids differ"
        everyone, once = list(range(len(self.items))), cache(self._row_loss)
        with torch.no_grad():
            for numbers in [*([number] for number in everyone), everyone]:
                cached, pixels = self.cached_loss(numbers), self.pixel_loss(numbers, once)
                assert abs(cached - pixels) < 2e-5 * pixels, f"rows {numbers}: {cached}, {pixels}"
            wrong = self.cached_loss(everyone, lambda codes: codes.map(torch.neg))
            assert abs(wrong - pixels) > 2e-5 * pixels, "wrong features give the same loss"

    def _messages(self, row):
        pictures = map(self.chats.picture, row.get("images", []))
        messages = []
        for message in row["messages"]:
            first, *others = message["content"].split("<image>")
            parts = [first, *(part for text in others for part in (next(pictures), text))]
            messages.append((message["role"], *(part for part in parts if part != "")))
        return messages
