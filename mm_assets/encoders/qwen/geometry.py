"""The sizes that an image passes through on its way to a Qwen3-VL tower, and its tokens."""

import math
from typing import Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.processor import ProcessorConfig
from mm_assets.conversation import ImageRole
from mm_assets.encoders.geometry import Geometry, Sizes
from mm_assets.encoders.interface import ALONE, NumberInRow, Size, Sizing
from mm_assets.encoders.qwen.tower_config import TowerConfig, vision_config
from mm_assets.errors import ModelError, SettingsError
from mm_assets.settings.fields import CAPS, Settings

_IMAGE_PAD, VISION_START = "<|image_pad|>", "<|vision_start|>"
_PROCESSOR_DEFAULTS = {
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "resample": 3,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# The defaults of qwen-vl-utils, which UniAR's inference applies before the processor.
_LEGACY_GRID = 28
_LEGACY_MIN_PIXELS = 4 * _LEGACY_GRID**2
_LEGACY_MAX_PIXELS = 16384 * _LEGACY_GRID**2


class QwenGeometry(Geometry):
    honours = (
        "chat_template",
        "profile",
        "max_long_edge",
        "min_pixels",
        "max_pixels",
        "target_canvas_size",
        "target_background",
    )
    placeholder = f"{VISION_START}{_IMAGE_PAD}<|vision_end|>"

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, trunk: TowerConfig | None = None
    ) -> None:
        """`trunk` is that of config.json, unless it is given."""
        trunk = trunk or TowerConfig.from_vision_config(vision_config(checkpoint.config))
        config = ProcessorConfig(checkpoint, _PROCESSOR_DEFAULTS)
        patches = {"patch_size": trunk.patch_size, "merge_size": trunk.spatial_merge_size}
        for name, size in (patches | {"temporal_patch_size": trunk.temporal_patch_size}).items():
            config.require(name, config.size(name) == size, f"the vision tower's {size}")
        least = settings.min_pixels or config.size(
            "min_pixels", "size.min_pixels", "size.shortest_edge"
        )
        most = settings.max_pixels or config.size(
            "max_pixels", "size.max_pixels", "size.longest_edge"
        )
        if least > most:
            error = SettingsError if settings.min_pixels or settings.max_pixels else ModelError
            raise error(
                f"The lower pixel bound for {checkpoint}, {least}, is above the upper one, {most}. "
                "Set min_pixels and max_pixels so that it is not."
            )
        if settings.profile == "checkpoint" and settings.max_long_edge != CAPS[0]:
            raise SettingsError(
                "max_long_edge belongs to the profile legacy_cap_qwen, and this build's is "
                "checkpoint. Set that profile, or bound pictures with max_pixels."
            )
        self.trunk, self._settings, self._bounds = trunk, settings, (least, most)
        self.identity = patches | {"min_pixels": least, "max_pixels": most}
        self.pixels = config.pixels("bicubic")
        names = ("im_start", "im_end", "vision_start", "vision_end", "image_pad")
        self.tokens = {name: f"<|{name}|>" for name in names}
        self._on_canvas = settings.profile == "understanding_input_grid16_target"
        if settings.profile == "legacy_cap_qwen":
            self.caps = tuple(cap for cap in CAPS if cap <= settings.max_long_edge)

    def sizing(
        self, width: int, height: int, role: ImageRole, cap: int | None, in_row: NumberInRow = ALONE
    ) -> Sizing:
        settings, sizes = self._settings, Sizes(width, height)
        if cap is not None:
            sizes.add("capped", "pillow", _scaled(sizes.current, min(cap, max(width, height))))
            sizes.require_ratio(settings.max_aspect_ratio)
            sizes.add("qwen", "pillow", _legacy_size(sizes.current))
        elif role == "generated_state" and self._on_canvas:
            side = settings.target_canvas_size
            sizes.add("scaled", "pillow", _scaled(sizes.current, side))
            sizes.add("canvas", "canvas", (side, side), settings.target_background)
        sizes.require_ratio(settings.max_aspect_ratio)
        patch, merge = self.trunk.patch_size, self.trunk.spatial_merge_size
        sizes.add(
            "final", "processor", _processor_size(sizes.current, patch * merge, *self._bounds)
        )
        across, down = (side // patch for side in sizes.current)
        return sizes.sizing((1, down, across), merge, self.placeholder, _IMAGE_PAD)

    def describe(self) -> dict[str, Any]:
        canvas = self._settings.pick("target_canvas_size", "target_background")
        return {
            "profile": self._settings.profile,
            **self.identity,
            **(canvas if self._on_canvas else dict.fromkeys(canvas)),
        }

    def smaller_images(self) -> str:
        return "lower max_long_edge" if any(self.caps) else "lower max_pixels"


def _scaled(size: Size, long_edge: int) -> Size:
    scale = long_edge / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _legacy_size(size: Size) -> Size:
    # qwen-vl-utils lifts a thin side to one cell before it judges the area; the processor does not.
    width, height = (max(_LEGACY_GRID, _nearest(side, _LEGACY_GRID)) for side in size)
    return _bounded(size, (width, height), _LEGACY_GRID, _LEGACY_MIN_PIXELS, _LEGACY_MAX_PIXELS)


def _processor_size(size: Size, cell: int, least: int, most: int) -> Size:
    nearest = _nearest(size[0], cell), _nearest(size[1], cell)
    return _bounded(size, nearest, cell, least, most)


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
