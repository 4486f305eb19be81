"""A checkpoint as transformers sees it. Nothing is imported or loaded for a remembered fact."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.memo import remember
from mm_assets.io.digests import Memo
from mm_assets.threads import once

if TYPE_CHECKING:
    from mm_assets.encoders.transformers.processing import Processing
    from mm_assets.encoders.transformers.skeleton import Skeleton

PROCESSOR_SETTINGS = ("min_pixels", "max_pixels", "image_splitting")


class Stock:
    def __init__(
        self, checkpoint: Checkpoint, options: Mapping[str, Any], cut: str, memo: Memo
    ) -> None:
        """`options` are those of `PROCESSOR_SETTINGS` that go to the processor."""
        self._checkpoint, self._options, self._cut, self._memo = checkpoint, options, cut, memo

    @once
    def skeleton(self) -> Skeleton:
        from mm_assets.encoders.transformers.skeleton import Skeleton

        return Skeleton(self._checkpoint)

    @once
    def processing(self) -> Processing:
        from mm_assets.encoders.transformers.loading import load_processor
        from mm_assets.encoders.transformers.processing import Processing

        config = self.skeleton().config
        processor = load_processor(self._checkpoint, self._options)
        return Processing(str(self._checkpoint), processor, config)

    @once
    def survey(self) -> dict[str, Any]:
        def make() -> dict[str, Any]:
            from mm_assets.encoders.transformers.survey import survey

            model, name = self.skeleton().hollow(), str(self._checkpoint)
            return survey(name, model, self.processing(), self._cut)

        return self.remember("survey", make)

    def remember(self, what: Any, compute: Callable[[], Any]) -> Any:
        key = [what, version("transformers"), self._options, self._cut]
        return remember(self._checkpoint, self._memo, key, compute)
