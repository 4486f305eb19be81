"""What a checkpoint's own processor makes of a picture's size."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.conversation import ImageRole
from mm_assets.encoders.geometry import Geometry
from mm_assets.encoders.interface import ALONE, AMONG_OTHERS, NumberInRow, Sizing, Step, encoded_as
from mm_assets.encoders.pixels.sizes import Size, Sizes
from mm_assets.encoders.transformers.stock import PROCESSOR_SETTINGS, Stock
from mm_assets.errors import RowRejected, SettingsError
from mm_assets.settings.fields import Settings

if TYPE_CHECKING:
    from mm_assets.chat.vocabulary import Vocabulary


class ProcessorGeometry(Geometry):
    honours = (*PROCESSOR_SETTINGS, "chat_template")
    runs_processor = True

    def __init__(self, checkpoint: Checkpoint, settings: Settings, stock: Stock) -> None:
        if settings.profile != "checkpoint":
            raise SettingsError(
                f"profile = {settings.profile!r} has no meaning here: {checkpoint} resizes "
                "pictures with its own processor. Leave the setting out."
            )
        self._settings, self._stock = settings, stock
        self._known: Callable[..., Sizing] = lru_cache(maxsize=4096)(self._sizing)
        facts = stock.remember("processor", lambda: stock.processing().facts())
        self.tokens, self.placeholder = {"image_pad": facts["pad"]}, facts["placeholder"]
        self.pixels = facts["pixels"]
        self.identity = {"merge_size": None, **self.pixels, "cut": settings.cut}

    @classmethod
    def defaults(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        return {"profile": "checkpoint"}

    def sizing(
        self, width: int, height: int, role: ImageRole, cap: int | None, in_row: NumberInRow = ALONE
    ) -> Sizing:
        Sizes(width, height).require_ratio(self._settings.max_aspect_ratio)
        return self._known((width, height), self._stock.processing().relevant(in_row))

    def describe(self) -> dict[str, Any]:
        return {"profile": "checkpoint"}

    def read_vocabulary(self, checkpoint: Checkpoint) -> Vocabulary:
        from mm_assets.chat.vocabulary import Vocabulary
        from mm_assets.encoders.transformers.loading import refusal

        processing = self._stock.processing()
        tokenizer = processing.processor.tokenizer
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise refusal(checkpoint, "its tokenizer is not one of the tokenizers library")
        structural, opening = processing.markup_tokens(), processing.opening()
        vocabulary = Vocabulary(checkpoint, structural, tokenizer, opening)
        if processing.pad not in vocabulary.controls:
            raise refusal(checkpoint, f"{processing.pad} is no special token of its tokenizer")
        return vocabulary

    def _sizing(self, size: Size, in_row: NumberInRow) -> Sizing:
        processing = self._stock.processing()
        try:
            processed = processing.of_size(size, in_row)
            if not (positions := processing.positions(processed)):
                raise ValueError("it fills no position")
            if positions == 1 and not self._takes_one_position(size):
                raise ValueError("one position, which is too few for the tower")
        except MemoryError:
            raise
        except Exception as error:  # Each processor has its own limits, and its own way to say so.
            cause = " ".join(str(error).split())[:200]
            raise RowRejected(
                "processor_refuses_picture", f"at {size[0]}x{size[1]} it fails with {cause!a}"
            ) from None
        among_others = processing.differs_among_others and in_row.among > 1
        steps = (Step(AMONG_OTHERS, *size),) if among_others else ()
        inputs = None
        if self._settings.cut == "tower":
            inputs = processing.outline(processing.of_size(size, encoded_as(steps)))
        grid = processing.grid(processed, in_row)
        return Sizing(
            steps, {"decoded": size}, grid, positions, processing.tokens(processed), inputs
        )

    def _takes_one_position(self, size: Size) -> bool:
        """Tried on a picture of a size that has one. Some towers squeeze that dimension away."""

        def attempt() -> bool:
            from PIL import Image

            from mm_assets.encoders.transformers.features import run_tower

            processed = self._stock.processing().of_picture(Image.new("RGB", size), ALONE)
            try:
                run_tower(self._stock.skeleton().hollow(), processed.tensors)
            except (RuntimeError, IndexError, ValueError):
                return False
            return True

        return self._stock.remember("one position", attempt)
