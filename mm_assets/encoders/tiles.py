"""The sizes and tokens that Idefics3's processor gives a picture, worked out by arithmetic.

Running that processor on a size takes several milliseconds, even with no pixels.
"""

import math
from typing import Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.processor import ProcessorConfig
from mm_assets.conversation import ImageRole
from mm_assets.encoders.geometry import Geometry, Sizes
from mm_assets.encoders.interface import ALONE, NumberInRow, Size, Sizing
from mm_assets.settings.fields import Settings

_IMAGE, _BORDER = "<image>", "<fake_token_around_image>"
_LONGEST_EDGE = 4096
# A config may leave out what equals transformers' default, so these must equal theirs.
_PATCH_SIZE, _SCALE_FACTOR = 32, 2
_PROCESSOR_DEFAULTS = {
    "size": {"longest_edge": 4 * 364},
    "max_image_size": {"longest_edge": 364},
    "do_image_splitting": True,
    "resample": 1,
    "image_mean": 0.5,
    "image_std": 0.5,
}


class TileGeometry(Geometry):
    """It has no caps: every picture is scaled, up or down, to one size."""

    honours = ("image_splitting",)
    placeholder = _IMAGE

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        config, model = ProcessorConfig(checkpoint, _PROCESSOR_DEFAULTS), checkpoint.config
        self._settings, self._tile = settings, config.size("max_image_size.longest_edge")
        self.tokens = {"image_pad": _IMAGE, "image_border": _BORDER}
        self.pixels = config.pixels("lanczos", "bicubic", "bilinear")
        self.identity = {
            "patch_size": (model.get("vision_config") or {}).get("patch_size", _PATCH_SIZE),
            "merge_size": model.get("scale_factor", _SCALE_FACTOR),
            "tile_size": self._tile,
            "longest_edge": config.size("size.longest_edge"),
            "image_splitting": bool(settings.image_splitting),
        }

    @classmethod
    def defaults(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        splits = ProcessorConfig(checkpoint, _PROCESSOR_DEFAULTS).flag("do_image_splitting")
        return super().defaults(checkpoint) | {"image_splitting": splits}

    def sizing(
        self, width: int, height: int, role: ImageRole, cap: int | None, in_row: NumberInRow = ALONE
    ) -> Sizing:
        sizes, tile = Sizes(width, height), self._tile
        sizes.require_ratio(self._settings.max_aspect_ratio)
        scaled = _with_long_edge(sizes.current, self.identity["longest_edge"], multiple=2)
        if max(scaled) > _LONGEST_EDGE:
            scaled = _with_long_edge(scaled, _LONGEST_EDGE, multiple=1)
        sizes.add("scaled", "processor", scaled)
        final = (tile, tile)
        if self._settings.image_splitting:
            final = _with_long_edge(scaled, math.ceil(max(scaled) / tile) * tile, multiple=tile)
        sizes.add("final", "processor", final)
        columns, rows = (range(1, side // tile + 1) for side in final)
        tiles, markup = len(columns) * len(rows), f"{_BORDER}<global-img>{_IMAGE}{_BORDER}"
        if tiles > 1:  # A picture that is cut up is followed by one more tile, of the whole.
            lines = ["".join(f"{_BORDER}<row_{r}_col_{c}>{_IMAGE}" for c in columns) for r in rows]
            tiles, markup = tiles + 1, "\n".join([*lines, "", markup])
        side = tile // self.identity["patch_size"]
        return sizes.sizing((tiles, side, side), self.identity["merge_size"], markup, _IMAGE)

    def describe(self) -> dict[str, Any]:
        return {"profile": None, "flat_positions": True, **self.identity}

    def smaller_images(self) -> str | None:
        return "set image_splitting=false" if self._settings.image_splitting else None


def _with_long_edge(size: Size, long_edge: int, multiple: int) -> Size:
    # The order of the float operations is the processor's, so that every tie falls the same way.
    width, height = size
    ratio = width / height
    short = int(long_edge / ratio) if width >= height else int(long_edge * ratio)
    short = max(1, math.ceil(short / multiple) * multiple)
    return (long_edge, short) if width >= height else (short, long_edge)
