"""TRANSITION: `Source` reads every dataset."""

from typing import Self

from mm_assets.sources.source import Source


class Mix(Source):
    def of(self, key: str) -> Self:
        return self
