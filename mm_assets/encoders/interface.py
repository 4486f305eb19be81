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

ALONE = 2**62
"""The `least_patches` of an encoder that takes one picture at a time."""

CODES = "codes"
"""The name of an encoder's main output. Its other outputs are extras."""

RECIPE, PICTURES = "forward_recipe", "tower_inputs"
"""Keys of an item and a batch, whose values are JSON: how the model takes features, and with
`cut = "tower"` what each picture's pixels looked like."""
ENCODER, ENCODERS = "encoder_contract", "encoder_contracts"
"""Keys of an item, for that contract as JSON, and of a batch, for the distinct ones of its items."""
AMONG_OTHERS = "processor_among_others"
"""The step of a processor that treats a picture otherwise when its row has another."""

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


class Place(NamedTuple):
    """A picture's number among those of its row."""

    index: int = 0  # type: ignore[assignment]
    among: int = 1


@dataclass(frozen=True)
class Sizing:
    """What becomes of one image, worked out from its size alone."""

    steps: tuple[Step, ...]
    """The pixel recipe, which keys the image's codes. Steps that change nothing are left out."""
    sizes: Mapping[str, tuple[int, int]]
    """Width and height after each named stage, from `decoded` to `final`."""
    grid: Grid
    positions: int
    """Pad tokens in the sequence."""
    markup: str = ""
    """What the checkpoint's processor writes for it, where that was run."""
    inputs: Mapping[str, Any] | None = None
    """With `cut = "tower"`, an outline of the processor's output."""


@dataclass(frozen=True)
class Output:
    """What one visual position holds. Bits are stored eight to a byte, most significant first."""

    dtype: Literal["bits", "bfloat16", "float32", "int8"]
    shape: tuple[int, ...]


class Geometry(Protocol):
    @property
    def caps(self) -> Sequence[int | None]:
        """The caps to try for a row, in order."""

    def sizing(
        self, width: int, height: int, role: ImageRole, cap: int | None, place: Place = ...
    ) -> Sizing:
        """Raises `RowRejected` for an image that the processor cannot take."""

    def describe(self) -> dict[str, Any]:
        """The part of an item's `preprocessing` that all rows share."""


class Encoder(Protocol):
    least_patches: int
    """What a picture counts for in a batch, at least. `encode` gets a batch's end to end."""

    shares_cores: bool
    """Whether two batches on a CPU can be in flight at once, and fill each other's gaps."""

    def prepare(self, image: Image.Image, steps: Sequence[Step]) -> Any:
        """A picture on the CPU, as uint8 rows or as a list. Several threads call this at once."""

    def encode(self, pixels: Any, grids: Sequence[Grid]) -> dict[str, torch.Tensor]:
        """Each output, as (rows, width) on the device, in the type that it was computed in."""
