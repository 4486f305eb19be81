"""One encoder for pictures and clips."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch

from mm_assets.conversation import Request
from mm_assets.encoders.interface import Encoder
from mm_assets.threads import once

if TYPE_CHECKING:
    from mm_assets.encoders.transformers.clip_encoder import ClipEncoder

_A_BATCH = 2**40
"""A clip is cut to the size of a batch by its encoder, and so shares one with nothing."""


class MixedEncoder:
    """The part for clips is loaded when the first clip comes."""

    def __init__(self, pictures: Encoder, load_clips: Callable[[], ClipEncoder]) -> None:
        self.pictures, self._load_clips = pictures, load_clips
        self.shares_cores, self.ragged = pictures.shares_cores, pictures.ragged

    @once
    def _clips(self) -> ClipEncoder:
        return self._load_clips()

    def patches(self, request: Request) -> int:
        if request.kind != "video":
            return self.pictures.patches(request)
        # Now, since a tower that is loaded by a decoding thread keeps to that thread's one core.
        self._clips()
        return _A_BATCH

    def prepare(self, loaded: Any, request: Request) -> Any:
        own = self._clips() if request.kind == "video" else self.pictures
        return own.prepare(loaded, request)

    def encode(
        self, prepared: Sequence[Any], requests: Sequence[Request]
    ) -> dict[str, torch.Tensor]:
        found = []
        pairs = zip(prepared, requests, strict=True)
        for are_clips, run in groupby(pairs, lambda pair: pair[1].kind == "video"):
            if are_clips:
                found += [self._clips().encode(*pair) for pair in run]
            else:
                found.append(self.pictures.encode(*map(list, zip(*run, strict=True))))
        if len(found) == 1:
            return found[0]
        return {name: torch.cat([one[name] for one in found]) for name in found[0]}
