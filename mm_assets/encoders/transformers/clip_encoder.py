"""The encoder of any model's clips, which holds few frames at full size or as floats."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.image_utils import SizeDict
from transformers.video_processing_utils import BaseVideoProcessor

from mm_assets.conversation import Request
from mm_assets.encoders.interface import CODES, Clip, Step, steps_of
from mm_assets.encoders.transformers.clips import ClipProcessing
from mm_assets.encoders.transformers.features import as_rows, placed, run_tower
from mm_assets.encoders.transformers.projector import Recorder
from mm_assets.errors import ModelError
from mm_assets.threads import once

Rows = dict[str, Tensor]

_PATCH_AREA = 16**2
_SAME = 0.05
"""By how much of their norm frames' features may differ among others. It is bfloat16's rounding, in
float32 too: the proof must meet the choice that a build makes, and holds it to a stricter bound."""


class ClipEncoder:
    """Frames are resized one by one, and go through the tower a few at a time.

    Each shortcut is tried once against the processor and the tower on a whole clip.
    """

    def __init__(
        self,
        model: Any,
        processing: ClipProcessing,
        recorder: Recorder | None,
        max_patches: int,
        dtype: torch.dtype,
        device: str,
    ) -> None:
        self._model, self._processing, self._recorder = model, processing, recorder
        self._max_patches, self._dtype, self._device = max_patches, dtype, torch.device(device)

    def prepare(self, loaded: Iterable[np.ndarray], request: Request) -> Tensor:
        """(frames, 3, height, width) uint8."""
        clip = Clip.of(request)
        if clip.processor != self._processing.digest:
            raise ModelError(
                "A clip was sized for another video processor than this model's. A teacher or a "
                "reference model needs the video processor's config that the student has."
            )
        return self._resized(loaded, len(clip.frames), self._steps(request))

    @torch.no_grad()
    def encode(self, frames: Tensor, request: Request) -> Rows:
        clip, unit = Clip.of(request), self._processing.unit
        fitting = self._max_patches * _PATCH_AREA // (frames.shape[2] * frames.shape[3])
        step, resized = unit * max(1, fitting), bool(self._steps(request))
        if resized and len(frames) > step and (closing := self._closing_rows()) is not None:
            rows = self._in_pieces(frames, clip, step, closing)
        else:
            rows = self._run(frames, clip, resized)
        if not self._recorder and len(rows[CODES]) != request.positions:
            raise ModelError(
                f"The processor gives a clip {request.positions} positions, and the tower "
                f"{len(rows[CODES])}. A model that sizes a clip by its pixels cannot be cached."
            )
        return rows

    def _steps(self, request: Request) -> list[Step]:
        return steps_of(request) if self._resizes_alike() else []

    def _resized(self, frames: Iterable[np.ndarray], count: int, steps: Sequence[Step]) -> Tensor:
        videos, whole = self._processing.videos, None
        for number, pixels in zip(range(count), frames, strict=True):
            # Channels stay last in memory, which is what the fast resizing of bytes needs.
            frame = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
            for step in steps:
                size = SizeDict(height=step.height, width=step.width)
                frame = BaseVideoProcessor.resize(videos, frame, size, videos.resample)
            if whole is None:
                whole = frame.new_empty(count, *frame.shape[1:])
            whole[number] = frame[0]
        assert whole is not None, "a clip has a frame"
        return whole

    def _run(self, frames: Tensor, clip: Clip, resized: bool) -> Rows:
        options: dict[str, Any] = {"do_resize": False} if resized else {}
        if resized:  # Resizing gives other values on another device, and the rest does not.
            frames = frames.to(self._device)
        tensors = self._processing.of_frames(frames, clip, **options).tensors
        tensors = placed(tensors, self._device, self._dtype)
        if self._recorder:
            return self._recorder.record(lambda: run_tower(self._model, tensors))
        return as_rows(run_tower(self._model, tensors))

    def _in_pieces(self, frames: Tensor, clip: Clip, step: int, closing: int) -> Rows:
        pieces = []
        for start in range(0, len(frames), step):
            numbers = list(range(start, min(start + step, len(frames))))
            numbers += numbers[-1:] * (self._processing.unit - len(numbers))
            own = clip._replace(frames=tuple(clip.frames[number] for number in numbers))
            rows = self._run(frames[numbers], own, True)
            spare = closing if start + step < len(frames) else 0
            pieces.append({name: some[: len(some) - spare] for name, some in rows.items()})
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    @cached_property
    def _probe(self) -> tuple[np.ndarray, Tensor]:
        """Frames that are unlike each other, as they are decoded and as they are prepared."""
        clip = self._processing.probe
        count, steps = len(clip.frames), self._processing.sizing(clip).steps
        noise = np.random.default_rng(0).integers(128, size=(count, *clip.size[::-1], 3))
        decoded = noise.astype(np.uint8)
        decoded[count // 2 :, :, :, 1:] += 128
        return decoded, self._resized(decoded, count, steps)

    @once
    def _resizes_alike(self) -> bool:
        (decoded, resized), processing = self._probe, self._processing
        frames = torch.from_numpy(decoded).permute(0, 3, 1, 2).contiguous()
        plain = processing.of_frames(frames, processing.probe).tensors
        try:
            ours = processing.of_frames(resized, processing.probe, do_resize=False).tensors
        except Exception:  # Each processor that must resize fails in its own way.
            return False
        return all(torch.equal(one, ours[name]) for name, one in plain.items())

    @once
    def _closing_rows(self) -> int | None:
        """That a tower adds after a clip's last frame. None if frames need each other."""
        frames, clip, unit = self._probe[1], self._processing.probe, self._processing.unit
        whole = self._run(frames, clip, True)
        try:
            apart = self._in_pieces(frames, clip, unit, 0)
        except (ValueError, RuntimeError, IndexError):  # It takes only so many frames at once.
            return None
        closing = len(apart[CODES]) - len(whole[CODES])
        for name, rows in whole.items():
            first, second = apart[name].tensor_split(2)
            joined = torch.cat([first[: len(first) - closing], second]).float()
            if joined.shape != rows.shape or not (joined - rows).norm() <= _SAME * joined.norm():
                return None
        return closing
