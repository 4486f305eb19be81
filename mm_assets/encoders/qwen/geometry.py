"""The sizes that an image passes through on its way to a Qwen3-VL tower."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from mm_assets.conversation import ImageRole
from mm_assets.encoders.interface import Place, Sizing
from mm_assets.encoders.pixels.sizes import Size, Sizes
from mm_assets.settings.fields import CAPS, Settings

# The defaults of qwen-vl-utils, which UniAR's inference applies before the processor.
_LEGACY_GRID = 28
_LEGACY_MIN_PIXELS = 4 * _LEGACY_GRID**2
_LEGACY_MAX_PIXELS = 16384 * _LEGACY_GRID**2


@dataclass(frozen=True)
class Processor:
    patch_size: int
    merge_size: int
    min_pixels: int
    max_pixels: int


class QwenGeometry:
    def __init__(self, processor: Processor, settings: Settings) -> None:
        self._processor = processor
        self._settings = settings
        self._capped = settings.profile == "legacy_cap_qwen"
        self._on_canvas = settings.profile == "understanding_input_grid16_target"
        allowed = tuple(cap for cap in CAPS if cap <= settings.max_long_edge)
        self.caps: tuple[int | None, ...] = allowed if self._capped else (None,)

    def sizing(
        self, width: int, height: int, role: ImageRole, cap: int | None, place: Place = Place()
    ) -> Sizing:
        settings, processor = self._settings, self._processor
        sizes = Sizes(width, height)
        if cap is not None:
            sizes.add("capped", "pillow", _scaled(sizes.current, min(cap, max(width, height))))
            sizes.require_ratio(settings.max_aspect_ratio)
            sizes.add("qwen", "pillow", _legacy_size(sizes.current))
        elif role == "generated_state" and self._on_canvas:
            side = settings.target_canvas_size
            sizes.add("scaled", "pillow", _scaled(sizes.current, side))
            sizes.add("canvas", "canvas", (side, side), settings.target_background)
        sizes.require_ratio(settings.max_aspect_ratio)
        sizes.add("final", "processor", _processor_size(sizes.current, processor))
        across, down = (side // processor.patch_size for side in sizes.current)
        return sizes.sizing((1, down, across), processor.merge_size)

    def describe(self) -> dict[str, Any]:
        canvas = self._settings.pick("target_canvas_size", "target_background")
        return {
            "profile": self._settings.profile,
            **asdict(self._processor),
            **(canvas if self._on_canvas else dict.fromkeys(canvas)),
        }


def _scaled(size: Size, long_edge: int) -> Size:
    scale = long_edge / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _legacy_size(size: Size) -> Size:
    # qwen-vl-utils lifts a thin side to one cell before it judges the area; the processor does not.
    width, height = (max(_LEGACY_GRID, _nearest(side, _LEGACY_GRID)) for side in size)
    return _bounded(size, (width, height), _LEGACY_GRID, _LEGACY_MIN_PIXELS, _LEGACY_MAX_PIXELS)


def _processor_size(size: Size, processor: Processor) -> Size:
    cell = processor.patch_size * processor.merge_size
    nearest = _nearest(size[0], cell), _nearest(size[1], cell)
    return _bounded(size, nearest, cell, processor.min_pixels, processor.max_pixels)


def _nearest(side: int, cell: int) -> int:
    return round(side / cell) * cell


def _bounded(size: Size, nearest: Size, cell: int, least: int, most: int) -> Size:
    # The order of the float operations is the libraries', so that every tie falls the same way.
    area = size[0] * size[1]
    width, height = nearest
    if width * height > most:
        shrink = math.sqrt(area / most)
        width, height = (max(1, math.floor(side / shrink / cell)) * cell for side in size)
    elif width * height < least:
        grow = math.sqrt(least / area)
        width, height = (math.ceil(side * grow / cell) * cell for side in size)
    return width, height
