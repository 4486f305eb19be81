"""A cache's rows as the samples that BAGEL's `PackedDataset` packs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any, Protocol

import torch
from PIL import Image
from torch.utils.data import Dataset

from mm_assets.errors import SettingsError
from mm_assets.reader.facts import clip_frames

if TYPE_CHECKING:
    from mm_assets.reader.cache import Cache


class Transform(Protocol):
    stride: int
    """Pixels along each side of one token."""

    def __call__(self, image: Image.Image) -> torch.Tensor:
        """(channels, height, width)"""


@dataclass
class _Sample:
    text_ids_list: list[list[int]] = field(default_factory=list)
    image_tensor_list: list[torch.Tensor] = field(default_factory=list)
    num_tokens: int = 0
    sequence_plan: list[dict[str, Any]] = field(default_factory=list)

    def add_text(self, ids: list[int], loss: bool) -> None:
        self.text_ids_list.append(ids)
        self.num_tokens += len(ids)
        self._plan("text", loss, enable_cfg=True)

    def add_image(
        self, kind: str, pixels: torch.Tensor, stride: int, loss: bool = False, **clip: int
    ) -> None:
        self.image_tensor_list.append(pixels)
        self.num_tokens += pixels.shape[-2] * pixels.shape[-1] // stride**2
        self._plan(kind, loss, enable_cfg=not loss, **clip)

    def _plan(self, kind: str, loss: bool, enable_cfg: bool, **clip: int) -> None:
        flags = {"enable_cfg": int(enable_cfg), "loss": int(loss), "special_token_loss": 0}
        self.sequence_plan.append({"type": kind, **flags, "special_token_label": None, **clip})


class BagelDataset(Dataset):
    """Sample `i` is `cache[i]`, through the caller's tokenizer and transforms.

    `observation_vae` puts a `vae_image` before each observation. With `clips`, generated images
    with no text between them are one clip, `frame_delta` apart. A video's frames are as far apart
    as they are in its file.
    """

    def __init__(
        self,
        cache: Cache,
        tokenizer: Any,
        vae_transform: Transform,
        vit_transform: Transform,
        *,
        observation_vae: bool = False,
        clips: bool = False,
        frame_delta: int = 1,
    ) -> None:
        cache.require_split()
        for name, transform in (("vae_transform", vae_transform), ("vit_transform", vit_transform)):
            if getattr(transform, "stride", 0) < 1:
                raise SettingsError(f"{name} needs a `stride`: the side of one token, in pixels.")
        self._cache, self._tokenizer = cache, tokenizer
        self._vae, self._vit = vae_transform, vit_transform
        self._observation_vae, self._clips, self._frame_delta = observation_vae, clips, frame_delta

    def __len__(self) -> int:
        return len(self._cache)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self._cache[index]
        images = self._cache.images(item)
        sample = _Sample()
        for message, taught in zip(item["messages"], item["taught_messages"], strict=True):
            for run in _runs(message["content"], images):
                if isinstance(run, str):
                    sample.add_text(self._encode(run), loss=taught)
                elif isinstance(run, int):
                    numbers = item["preprocessing"]["videos"][run]["frames"]
                    frames = map(Image.fromarray, clip_frames(self._cache, item, run))
                    self._add_clip(sample, frames, numbers, taught)
                elif taught and self._clips and len(run) > 1:
                    numbers = [place * self._frame_delta for place in range(len(run))]
                    self._add_clip(sample, run, numbers, loss=True)
                else:
                    for image in run:
                        self._add_still(sample, image, generated=taught)
        return vars(sample)

    def _encode(self, text: str) -> list[int]:
        if not hasattr(self._tokenizer, "split_special_tokens"):
            return list(self._tokenizer.encode(text))
        # A control token that was typed in a row stays text. BAGEL adds its own around each entry.
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def _add_still(self, sample: _Sample, image: Image.Image, generated: bool) -> None:
        if generated or self._observation_vae:
            pixels = self._vae(image)
            if generated:
                sample.add_image("vae_image", pixels.clone(), self._vae.stride, loss=True)
            sample.add_image("vae_image", pixels, self._vae.stride)
        sample.add_image("vit_image", self._vit(image), self._vit.stride)

    def _add_clip(
        self, sample: _Sample, frames: Iterable[Image.Image], numbers: Sequence[int], loss: bool
    ) -> None:
        for place, frame in enumerate(frames):
            last = place == len(numbers) - 1
            clip: dict[str, int] = {"split_start": place == 0, "split_end": last}
            if not last:
                clip["frame_delta"] = numbers[place + 1] - numbers[place]
            sample.add_image("vae_image", self._vae(frame), self._vae.stride, loss, **clip)


def _runs(
    events: Sequence[dict[str, Any]], images: Sequence[Image.Image]
) -> Iterator[str | int | list[Image.Image]]:
    """Texts, the indexes of videos, and runs of pictures. White space alone is not a text."""
    kept = (event for event in events if event["type"] != "text" or event["text"].strip())
    for kind, run in groupby(kept, lambda event: event["type"]):
        if kind == "text":
            yield "".join(event["text"] for event in run)
        elif kind == "video":
            yield from (event["index"] for event in run)
        else:
            yield [images[event["index"]] for event in run]
