"""How Idefics3's processor makes square tiles of an image, and the tokens that stand for them."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from mm_assets.conversation import ImageRole
from mm_assets.encoders.interface import Place, Sizing
from mm_assets.encoders.pixels.sizes import Size, Sizes

IMAGE = "<image>"
BORDER = "<fake_token_around_image>"

_LONGEST_EDGE = 4096


@dataclass(frozen=True)
class TileProcessor:
    patch_size: int
    merge_size: int
    tile_size: int
    longest_edge: int
    image_splitting: bool


class Idefics3Geometry:
    # The processor scales every image, up or down, to one size, so a cap would save no token.
    caps = (None,)

    def __init__(self, processor: TileProcessor, max_aspect_ratio: float) -> None:
        self._processor = processor
        self._max_aspect_ratio = max_aspect_ratio

    def sizing(
        self, width: int, height: int, role: ImageRole, cap: int | None, place: Place = Place()
    ) -> Sizing:
        processor, tile = self._processor, self._processor.tile_size
        sizes = Sizes(width, height)
        sizes.require_ratio(self._max_aspect_ratio)
        scaled = _with_long_edge(sizes.current, processor.longest_edge, multiple=2)
        if max(scaled) > _LONGEST_EDGE:
            scaled = _with_long_edge(scaled, _LONGEST_EDGE, multiple=1)
        sizes.add("scaled", "processor", scaled)
        final = (tile, tile)
        if processor.image_splitting:
            final = _with_long_edge(scaled, math.ceil(max(scaled) / tile) * tile, multiple=tile)
        sizes.add("final", "processor", final)
        pieces = (final[0] // tile) * (final[1] // tile)
        side = tile // processor.patch_size
        # A picture that is cut up is followed by one more tile, of the whole.
        return sizes.sizing((pieces + (pieces > 1), side, side), processor.merge_size)

    def describe(self) -> dict[str, Any]:
        return {"profile": None, "flat_positions": True, **asdict(self._processor)}

    def markup(self, sizing: Sizing) -> str:
        """An image's tokens, with one pad for each tile."""
        whole = f"{BORDER}<global-img>{IMAGE}{BORDER}"
        if sizing.grid[0] == 1:
            return whole
        columns, rows = (side // self._processor.tile_size for side in sizing.sizes["final"])
        lines = [
            "".join(f"{BORDER}<row_{row}_col_{column}>{IMAGE}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        return "\n".join([*lines, "", whole])


def _with_long_edge(size: Size, long_edge: int, multiple: int) -> Size:
    # The order of the float operations is the processor's, so that every tie falls the same way.
    width, height = size
    ratio = width / height
    short = int(long_edge / ratio) if width >= height else int(long_edge * ratio)
    short = max(1, math.ceil(short / multiple) * multiple)
    return (long_edge, short) if width >= height else (short, long_edge)
