"""The processor's share of a build: how a picture is resized, and which tokens stand for it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from mm_assets.chat.media import MediaTokens
from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.conversation import ImageRole
from mm_assets.encoders.interface import Grid, NumberInRow, Size, Sizing, Step
from mm_assets.errors import ModelError, RowRejected

if TYPE_CHECKING:
    from mm_assets.chat.vocabulary import Vocabulary

TOKEN_SETTINGS = {
    "image_pad": "image_token_id",
    "vision_start": "vision_start_token_id",
    "vision_end": "vision_end_token_id",
    "image_gen": "image_gen_token_id",
}
"""The entries of config.json that must agree with a geometry's `tokens`."""


class Geometry(ABC):
    honours: ClassVar[tuple[str, ...]]
    """The optional settings that it reads."""
    runs_processor: ClassVar[bool] = False
    """If not, tokenising imports neither torch nor transformers."""

    caps: Sequence[int | None] = (None,)
    """The caps to try for a row, in order."""
    tokens: Mapping[str, str]
    """Structural control tokens, by the name that the tokenizer contract gives them."""
    placeholder: str
    """What the chat template writes for an image."""
    identity: dict[str, Any]
    """All that sizes take from the checkpoint and from settings outside `SIZING_SETTINGS`. It has
    `merge_size`."""
    pixels: dict[str, Any]
    """All that decides a picture's pixels besides its request."""

    @classmethod
    def defaults(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """For `PIXEL_DEFAULTS`: what the model's own inference does."""
        return {"profile": "checkpoint", "image_splitting": False}

    @abstractmethod
    def sizing(
        self, width: int, height: int, role: ImageRole, cap: int | None, in_row: NumberInRow = ...
    ) -> Sizing:
        """Raises `RowRejected` for an image that the processor cannot take."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The part of an item's `preprocessing` that all rows share."""

    @abstractmethod
    def smaller_images(self) -> str | None:
        """The change of a setting that would give an image fewer tokens, if there is one."""

    def takes_pixel_bounds(self) -> bool:
        """Whether `min_pixels` and `max_pixels` may be set."""
        return "max_pixels" in self.honours

    def read_vocabulary(self, checkpoint: Checkpoint) -> Vocabulary:
        from mm_assets.chat.vocabulary import Vocabulary

        vocabulary = Vocabulary(checkpoint, self.tokens.values())
        for name, token in self.tokens.items():
            if token not in vocabulary.controls:
                raise ModelError(
                    f"{token} is not one token in the tokenizer of {checkpoint}. Use the "
                    "tokenizer that was released with the model."
                )
            setting = TOKEN_SETTINGS.get(name, "")
            configured = checkpoint.config.get(setting)
            if configured not in (None, vocabulary.controls[token]):
                raise ModelError(
                    f"{token} is {vocabulary.controls[token]} in the tokenizer of {checkpoint}, "
                    f"and {setting} in its config.json is {configured}. Use the tokenizer that "
                    "was saved with the model."
                )
        return vocabulary


class Sizes:
    """The steps of one picture's pixel recipe, gathered stage by stage."""

    def __init__(self, width: int, height: int) -> None:
        self.current: Size = (width, height)
        self._stages = {"decoded": self.current}
        self._steps: list[Step] = []

    def add(self, stage: str, method: str, size: Size, fill: int = 0) -> None:
        if size != self.current:
            self._steps.append(Step(method, *size, fill))
        self._stages[stage] = self.current = size

    def require_ratio(self, limit: float) -> None:
        ratio = max(self.current) / min(self.current)
        if ratio > limit:
            width, height = self._stages["decoded"]
            raise RowRejected(
                "extreme_aspect_ratio",
                f"an image of {width}x{height} reaches a ratio of {ratio:.1f}; "
                f"max_aspect_ratio is {limit:g}",
            )

    def sizing(self, grid: Grid, merge_size: int, markup: str, pad: str) -> Sizing:
        """`markup` has one `pad` for each frame or tile."""
        positions = grid[0] * grid[1] * grid[2] // merge_size**2
        tokens = MediaTokens(markup, pad, (positions // grid[0],))
        return Sizing(tuple(self._steps), self._stages, grid, positions, tokens)
