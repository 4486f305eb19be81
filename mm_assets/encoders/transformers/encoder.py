"""The encoder of any model: its own processor, then its own `get_image_features`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mm_assets.encoders.cpu.blocks import speed_up
from mm_assets.encoders.interface import CODES, Grid, Place, Step
from mm_assets.encoders.pixels.recipes import apply_steps
from mm_assets.encoders.transformers.features import as_rows, placed, run_tower
from mm_assets.encoders.transformers.geometry import encoded_at
from mm_assets.encoders.transformers.parts import tower_blocks
from mm_assets.encoders.transformers.processing import Processed, Processing
from mm_assets.encoders.transformers.projector import Recorder
from mm_assets.errors import ModelError


class AnyEncoder:
    joins_pictures = False

    def __init__(
        self,
        model: Any,
        processing: Processing,
        projectors: Mapping[str, str] | None,
        dtype: torch.dtype,
        device: str,
    ) -> None:
        self._model, self._processing = model, processing
        self._dtype, self._device = dtype, torch.device(device)
        self._recorder = Recorder(model, projectors) if projectors else None
        self.shares_cores = speed_up(tower_blocks(model), self._device, dtype)

    def prepare(self, image: Image.Image, steps: Sequence[Step]) -> Processed:
        return self._processing.of_picture(apply_steps(image, steps), encoded_at(steps))

    @torch.no_grad()
    def encode(self, pixels: Processed, grids: Sequence[Grid]) -> dict[str, Tensor]:
        tensors = placed(pixels.tensors, self._device, self._dtype)
        positions = self._processing.positions(pixels)
        if [self._processing.grid(pixels, Place())] != list(grids) and self._recorder:
            raise ModelError("The processor lays this picture out by its pixels, not by its size.")
        if self._recorder:
            rows = self._recorder.record(lambda: run_tower(self._model, tensors))
        else:
            rows = as_rows(run_tower(self._model, tensors))
            pads = int((pixels.tensors["input_ids"] == self._processing.pad_id).sum())
            if len(rows[CODES]) != pads:
                raise ModelError(
                    f"The processor gives a picture {pads} positions, and the tower "
                    f"{len(rows[CODES])}. Use the processor that was released with the model."
                )
            rows = {name: some[:positions] for name, some in rows.items()}
        return rows
