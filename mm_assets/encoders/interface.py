"""What a geometry gives and an encoder takes. Neither this nor making a family imports torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from mm_assets.chat.media import MediaTokens
from mm_assets.conversation import Media, Request

if TYPE_CHECKING:
    import torch

Size = tuple[int, int]
"""Width, then height."""
Grid = tuple[int, int, int]
"""Frames or tiles, then patches down and across."""

UNIAR = "uniar"
"""The one `model_type` that is not in transformers."""

CODES = "codes"
"""The name of an encoder's main output. Its other outputs are extras."""

RECIPE, PICTURES = "forward_recipe", "tower_inputs"
"""Keys of an item and a batch, whose values are JSON: how the model takes features, and with
`cut = "tower"` what each picture's pixels looked like."""
ENCODER, ENCODERS = "encoder_contract", "encoder_contracts"
"""Keys of an item, for that contract as JSON, and of a batch, for the distinct ones in it."""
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


class NumberInRow(NamedTuple):
    """Which of its row's pictures this is."""

    number: int = 0
    among: int = 1


ALONE = NumberInRow()


def encoded_as(steps: Sequence[Step]) -> NumberInRow:
    """A picture that differs among others is encoded beside a blank one, which is then dropped."""
    return NumberInRow(0, 1 + any(step.method == AMONG_OTHERS for step in steps))


class Clip(NamedTuple):
    """What a video processor is told of a clip. Each field is a parameter of its request."""

    frames: tuple[int, ...]
    """The numbers of the chosen ones, which may repeat."""
    length: int
    """How many there were to choose from."""
    fps: float
    size: Size
    processor: str
    """The digest of the video processor's config, which no contract covers."""

    @classmethod
    def of(cls, request: Request) -> Clip:
        frames, length, fps, size, processor = (request.parameters[name] for name in cls._fields)
        return cls(tuple(frames), length, fps, tuple(size), processor)


@dataclass(frozen=True)
class Sizing:
    """What becomes of one image or clip, worked out from its size alone."""

    steps: tuple[Step, ...]
    """The pixel recipe, which keys the image's codes. Steps that change nothing are left out."""
    sizes: Mapping[str, Size]
    """After each named stage, from `decoded` to `final`."""
    grid: Grid
    positions: int
    """Pad tokens in the sequence."""
    tokens: MediaTokens
    inputs: Mapping[str, Any] | None = None
    """For a clip, or with `cut = "tower"`, an outline of the processor's output."""
    clip: Clip | None = None
    pad_id: int | None = None
    """Of a clip's pad, which the tokenizer contract does not name."""
    unusual: bool = False
    """Whether a clip has other frames than the video processor would choose by itself."""

    def request(self, media: Media, decode: str) -> Request:
        parameters: dict[str, Any] = {"decode": decode, "steps": self.steps}
        if self.clip:
            parameters |= self.clip._asdict()
        if (media.start, media.end) != (None, None):
            parameters["range"] = [media.start, media.end]
        return Request(media.kind, media.sha256, parameters, self.grid, self.positions)


def steps_of(request: Request) -> list[Step]:
    return [Step(*step) for step in request.parameters["steps"]]


@dataclass(frozen=True)
class Output:
    """What one visual position holds. Bits are stored eight to a byte, most significant first."""

    dtype: Literal["bits", "bfloat16", "float32", "int8"]
    shape: tuple[int, ...]


class Encoder(Protocol):
    """Only an encoder and its geometry look inside a request's parameters."""

    shares_cores: bool
    """Whether two batches on a CPU can be in flight at once, and fill each other's gaps."""
    ragged: bool
    """Whether an output may have other rows than one for each position. Requests then go alone."""

    def patches(self, request: Request) -> int:
        """What the request counts for in a batch."""

    def prepare(self, loaded: Any, request: Request) -> Any:
        """The CPU's share of the work on one decoded input. Several threads call this at once."""

    def encode(
        self, prepared: Sequence[Any], requests: Sequence[Request]
    ) -> dict[str, torch.Tensor]:
        """Each output, as (rows, width) on the device, with the requests' rows end to end."""
