"""The encoder of any model: its own processor, then its own `get_image_features`."""

import math
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mm_assets.conversation import Request
from mm_assets.encoders.cpu.blocks import speed_up
from mm_assets.encoders.interface import ALONE, CODES, encoded_as, steps_of
from mm_assets.encoders.pixels.recipes import apply_steps
from mm_assets.encoders.running.devices import attention_without_plans, is_out_of_memory
from mm_assets.encoders.transformers.features import as_rows, placed, run_tower
from mm_assets.encoders.transformers.parts import tower_blocks
from mm_assets.encoders.transformers.processing import Processed, Processing, probe_pictures
from mm_assets.encoders.transformers.projector import Recorder
from mm_assets.encoders.transformers.varlen import attention_layers, use_varlen
from mm_assets.errors import ModelError
from mm_assets.wording import counted

Rows = dict[str, Tensor]

_PATCH_VALUES = 3 * 16**2
_FEWEST = 1024
"""The patches that a picture counts for at least, so that few are held at once."""
_VALUES_AT_ONCE = 16 * 3 * 512**2
"""Of pixels in one pass. CUDA takes a whole batch, which is halved if it does not fit."""
_ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 0.05}
"""By how much of its norm a picture's features may differ among others."""
_EQUAL_TILES = ("Idefics3ImageProcessor", "SmolVLMImageProcessor")
_AS_BYTES = {"do_pad": False, "do_rescale": False, "do_normalize": False}
"""Equal tiles need no padding. Normalising on the device saves two thirds of the CPU's work."""
_PIXELS = "pixel_values"
_OF_TEXT = re.compile(r"attention_mask|.*(input|type)_ids")


class AnyEncoder:
    """Pictures go through the tower together, if the first such came out as they do alone.

    That is tried for pictures of one size, and again for pictures of several.
    """

    def __init__(
        self,
        model: Any,
        processing: Processing,
        projectors: Mapping[str, str] | None,
        dtype: torch.dtype,
        device: str,
    ) -> None:
        self.model, self._processing = model, processing
        self._dtype, self._device = dtype, torch.device(device)
        self.ragged = bool(projectors)
        self._at_once = sys.maxsize if self._device.type == "cuda" else _VALUES_AT_ONCE
        self.blocks, self._trying = tower_blocks(model), threading.Lock()
        self.shares_cores = speed_up(self.blocks, self._device, dtype)
        self._images = processing.processor.image_processor
        self._options = _AS_BYTES if type(self._images).__name__ in _EQUAL_TILES else {}
        self.stacks: bool | None = bool(self._options) or None
        """Whether the tower takes pictures of one size together. None until that has been tried."""
        self.mixes: dict[Hashable, bool] = {}
        """The same for pictures of several sizes, by each `_loose_form` that has been tried."""
        probe = processing.probes[0]
        self._patches_each = _values(probe) / _PATCH_VALUES / processing.positions(probe)
        self.has_varlen = self._device.type == "cuda" and self.try_varlen()
        self.recorder = Recorder(model, projectors) if projectors else None

    @torch.no_grad()
    def try_varlen(self) -> bool:
        """Whether one attention kernel serves a batch from now on, having agreed with stock."""
        if not (layers := attention_layers(self.blocks)):
            return False
        pictures = [
            self._processing.of_picture(one, ALONE, **self._options) for one in probe_pictures()
        ]
        with attention_without_plans(str(self._device)):
            alone = [self._together([one])[0] for one in pictures]
            return use_varlen(layers, lambda: self._try(pictures, alone))

    def patches(self, request: Request) -> int:
        own = request.positions * self._patches_each
        return max(math.prod(request.grid) if self._processing.gives_grids else int(own), _FEWEST)

    def prepare(self, loaded: Image.Image, request: Request) -> Processed:
        processing, steps = self._processing, steps_of(request)
        one = processing.of_picture(apply_steps(loaded, steps), encoded_as(steps), **self._options)
        grid = processing.grid(one, ALONE) if processing.gives_grids else request.grid
        if (processing.positions(one), grid) != (request.positions, request.grid):
            raise ModelError(
                "The processor gives a picture other positions than its size calls for. A model "
                "that sizes a picture by its pixels cannot be cached."
            )
        return replace(one, tensors=placed(one.tensors, torch.device("cpu"), self._dtype))

    @torch.no_grad()
    def encode(self, prepared: Sequence[Processed], requests: Sequence[Request]) -> Rows:
        if self.recorder:
            return self.recorder.record(lambda: self._run(prepared))
        found = _by_groups(prepared, self._loose_form, self._of_any_sizes, self._at_once)
        return {name: torch.cat([one[name] for one in found]) for name in found[0]}

    def _loose_form(self, picture: Processed) -> Hashable:
        """Equal for pictures whose tensors can be put end to end, unless just one has company."""
        return self._pads(picture) > self._processing.positions(picture), *(
            (name, value.shape[1:]) if isinstance(value, Tensor) else object()
            for name, value in _of_pictures(picture.tensors).items()
        )

    def _of_any_sizes(self, pictures: Sequence[Processed]) -> list[Rows]:
        form = self._loose_form(pictures[0])
        # A tower may have a way of its own with pictures of one size, which has its own trial.
        differ = len(set(map(self._pads, pictures))) > 1
        if differ and self.mixes.get(form) and self.stacks is not False:
            return self._together(pictures)
        apart = _by_groups(pictures, _exact_form, self._of_one_size, self._at_once)
        others = [rows for rows in apart if len(rows[CODES]) != len(apart[0][CODES])]
        if form not in self.mixes and others and self._gap(apart[0], others[0]) > 4:
            with self._trying:
                if form not in self.mixes:
                    # The first comes again, or a tower that sorts pictures by size might pass.
                    self.mixes[form] = self._try([*pictures, pictures[0]], [*apart, apart[0]])
        return apart

    def _of_one_size(self, alike: Sequence[Processed]) -> list[Rows]:
        if self.stacks:
            return self._together(alike)
        alone = [self._together([one])[0] for one in alike]
        # Pictures that look the same to the tower would hide that it mixes them up.
        if self.stacks is None and self._gap(alone[0], alone[-1]) > 4:
            with self._trying:
                if self.stacks is None:
                    self.stacks = self._try(alike, alone)
        return alone

    def _try(self, pictures: Sequence[Processed], alone: Sequence[Rows]) -> bool:
        try:
            with _noting_dense_masks(self.blocks[:1]) as masks:
                together = self._together(pictures)
            return not masks and all(gap <= 1 for gap in map(self._gap, alone, together))
        except Exception as error:  # Each model that cannot fails in its own way.
            if is_out_of_memory(error):
                raise
            return False

    def _run(self, pictures: Sequence[Processed]) -> Any:
        first, *others = (placed(one.tensors, self._device, self._dtype) for one in pictures)
        if others:
            first = _of_pictures(first)
            first = {name: torch.cat([first[name], *(o[name] for o in others)]) for name in first}
        if self._options:
            own = self._images
            mean, std = (tuple(np.ravel(one).tolist()) for one in (own.image_mean, own.image_std))
            first[_PIXELS] = own.rescale_and_normalize(
                first[_PIXELS], own.do_rescale, own.rescale_factor, own.do_normalize, mean, std
            ).to(self._dtype)
        return run_tower(self.model, first)

    def _together(self, pictures: Sequence[Processed]) -> list[Rows]:
        rows, pads = as_rows(self._run(pictures)), list(map(self._pads, pictures))
        if len(rows[CODES]) != sum(pads):
            raise ModelError(
                f"The processor gives {counted(len(pictures), 'picture')} {sum(pads)} positions, "
                f"and the tower {len(rows[CODES])}. Use the processor that was released with the "
                "model."
            )
        # A picture's further pads are a companion's.
        starts = accumulate(pads[:-1], initial=0)
        spans = zip(starts, map(self._processing.positions, pictures), strict=True)
        return [{name: some[at : at + own] for name, some in rows.items()} for at, own in spans]

    def _pads(self, picture: Processed) -> int:
        return int((picture.tensors["input_ids"] == self._processing.pad_id).sum())

    def _gap(self, one: Rows, other: Rows) -> float:
        """In the worst output, as a multiple of what rounding explains, in the rows of both."""
        count = min(len(one[CODES]), len(other[CODES]))
        pairs = ((one[name][:count].float(), other[name][:count].float()) for name in one)
        gaps = [(rows - others).norm() / rows.norm().clamp(min=1e-30) for rows, others in pairs]
        return float(torch.stack(gaps).max()) / _ROUNDING[self._dtype]


@contextmanager
def _noting_dense_masks(blocks: Sequence[torch.nn.Module]) -> Iterator[list[torch.Size]]:
    """Pixtral keeps pictures apart by a mask over one sequence, which costs their count squared."""
    masks, thread = list[torch.Size](), threading.get_ident()

    def note(_: Any, arguments: Sequence[Any], named: Any = None) -> None:
        if threading.get_ident() != thread:  # Another lane, which may come without `named`.
            return
        shapes = [one.shape for one in (*arguments, *named.values()) if isinstance(one, Tensor)]
        masks.extend(s for s in shapes if len(s) == 4 and s[0] == 1 and s[2] == s[3] > 1)

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        yield masks


def _values(picture: Processed) -> int:
    """Of its pixels, which are its largest tensor."""
    return max(value.numel() for value in picture.tensors.values() if isinstance(value, Tensor))


def _of_pictures(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Without those of the text, whose length follows a picture's size."""
    return {name: value for name, value in tensors.items() if not _OF_TEXT.fullmatch(name)}


def _exact_form(picture: Processed) -> Hashable:
    """Equal for pictures that differ in nothing but their pixels' values."""

    def form(name: str, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return object()
        is_pixels = name == _PIXELS or value.is_floating_point()
        return name, value.shape, None if is_pixels else value.numpy().tobytes()

    return picture.markup, *(form(name, value) for name, value in picture.tensors.items())


def _by_groups(
    pictures: Sequence[Processed],
    form: Callable[[Processed], Hashable],
    run: Callable[[Sequence[Processed]], list[Rows]],
    at_once: int,
) -> list[Rows]:
    """Each picture's rows, from running those of one form together, a few at a time."""
    groups, found = defaultdict(list), dict[int, Rows]()
    for number, picture in enumerate(pictures):
        groups[form(picture)].append(number)
    for numbers in groups.values():
        step = max(1, at_once // max(_values(pictures[n]) for n in numbers))
        for some in (numbers[start : start + step] for start in range(0, len(numbers), step)):
            found.update(zip(some, run([pictures[n] for n in some]), strict=True))
    return [found[number] for number in range(len(pictures))]
