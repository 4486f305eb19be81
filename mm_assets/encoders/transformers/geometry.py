"""What a checkpoint's own processor makes of a picture's size."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from mm_assets.conversation import ImageRole
from mm_assets.encoders.interface import AMONG_OTHERS, Place, Sizing, Step
from mm_assets.encoders.pixels.sizes import Sizes
from mm_assets.errors import RowRejected
from mm_assets.settings.fields import Settings

if TYPE_CHECKING:
    from mm_assets.encoders.transformers.family import AnyModel


class ProcessorGeometry:
    caps = (None,)

    def __init__(self, family: "AnyModel", settings: Settings) -> None:
        self._family, self._settings = family, settings
        self._known: Callable[..., Sizing] = lru_cache(maxsize=4096)(self._sizing)

    def sizing(
        self, width: int, height: int, role: ImageRole, cap: int | None, place: Place = Place()
    ) -> Sizing:
        Sizes(width, height).require_ratio(self._settings.max_aspect_ratio)
        return self._known(width, height, self._family.processing().relevant(place))

    def describe(self) -> dict[str, Any]:
        return {"profile": "checkpoint"}

    def _sizing(self, width: int, height: int, place: Place) -> Sizing:
        processing = self._family.processing()
        try:
            processed = processing.of_size((width, height), place)
            if not (positions := processing.positions(processed)):
                raise ValueError("it fills no position")
            if positions == 1 and not self._family.takes_one_position(width, height):
                raise ValueError("one position, which is too few for the tower")
        except MemoryError:
            raise
        except Exception as error:  # Each processor has its own limits, and its own way to say so.
            cause = " ".join(str(error).split())[:200]
            raise RowRejected(
                "processor_refuses_picture", f"at {width}x{height} it fails with {cause!a}"
            ) from None
        in_company = processing.minds_company and place.among > 1
        steps = (Step(AMONG_OTHERS, width, height),) if in_company else ()
        inputs = None
        if self._settings.cut == "tower":
            inputs = processing.outline(processing.of_size((width, height), encoded_at(steps)))
        grid = processing.grid(processed, place)
        return Sizing(
            steps, {"decoded": (width, height)}, grid, positions, processed.markup, inputs
        )


def encoded_at(steps: Sequence[Step]) -> Place:
    """A picture that minds company is encoded with a blank companion, which is then dropped."""
    return Place(0, 2) if any(step.method == AMONG_OTHERS for step in steps) else Place()
