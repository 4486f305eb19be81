"""A store's memo, which writes down nothing that the store must not hold."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mm_assets.io.digests import Memo, digest_json

MEMO = "scratch/memo"


class StoreMemo(Memo):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.storable: Callable[[Any], Any] | None = None
        """Gives the part of a value that may be written, or None."""
        self._unwritten: dict[str, Any] = {}

    def get(self, key: Any) -> Any:
        held = self._unwritten.get(digest_json(key)) if self._unwritten else None
        return super().get(key) if held is None else held

    def put(self, key: Any, value: Any) -> None:
        part = self.storable(value) if self.storable else value
        if part is not value:
            self._unwritten[digest_json(key)] = value
        elif self._unwritten:
            self._unwritten.pop(digest_json(key), None)
        if part is not None:
            super().put(key, part)
