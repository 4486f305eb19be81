"""What a geometry and an encoder offer. Nothing here, or in making a family, imports torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch
    from PIL import Image

    from mm_assets.conversation import ImageRole

Grid = tuple[int, int, int]
"""Frames or tiles, then patches down and across."""

CODES = "codes"
"""The name of an encoder's main output. Its other outputs are extras."""

SIZING_SETTINGS = (
    "profile",
    "max_long_edge",
    "max_aspect_ratio",
    "target_canvas_size",
    "target_background",
)
"""What a geometry reads besides the tokenizer contract."""


class Step(NamedTuple):
    """One change to a picture, and the size after it."""

    method: str
    """`pillow` (bicubic), `canvas` (centre on `fill`), or `processor` (the checkpoint's resize)."""
    width: int
    height: int
    fill: int = 0


@dataclass(frozen=True)
class Sizing:
    """What becomes of one image, worked out from its size alone."""

    steps: tuple[Step, ...]
    """The pixel recipe, which keys the image's codes. Steps that change nothing are left out."""
    sizes: Mapping[str, tuple[int, int]]
    """Width and height after each named stage, from `decoded` to `final`."""
    grid: Grid
    positions: int
    """Pad tokens in the sequence, and rows of codes."""


@dataclass(frozen=True)
class Output:
    """What one visual position holds. Bits are stored eight to a byte, most significant first."""

    dtype: Literal["bits", "bfloat16", "float32"]
    shape: tuple[int, ...]


class Geometry(Protocol):
    @property
    def caps(self) -> Sequence[int | None]:
        """The caps to try for a row, in order."""

    def sizing(self, width: int, height: int, role: ImageRole, cap: int | None) -> Sizing:
        """Raises `RowRejected` for an image that the processor cannot take."""

    def describe(self) -> dict[str, Any]:
        """The part of an item's `preprocessing` that all rows share."""


class Encoder(Protocol):
    def prepare(self, image: Image.Image, steps: Sequence[Step]) -> torch.Tensor:
        """A decoded RGB picture as uint8 rows on the CPU. Several threads call this at once."""

    def encode(self, pixels: torch.Tensor, grids: Sequence[Grid]) -> dict[str, torch.Tensor]:
        """Each output, as (positions, width) on the device, for prepared rows joined in order."""
