"""How many of a partition's rows were rejected or warned of, as a receipt's summary has it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from mm_assets.sources.validation import Reject
from mm_assets.store.formats.tables import TableWriter


class RowCounts:
    def __init__(self, rejects: TableWriter) -> None:
        self._rejects = rejects
        self._accepted = 0
        self._reasons: Counter[str] = Counter()
        self._warnings: dict[str, dict[str, int]] = {}

    def reject(self, reject: Reject) -> None:
        self._rejects.add(asdict(reject))
        self._reasons[reject.reason] += 1

    def accept(self, row: int, warnings: Iterable[str]) -> None:
        self._accepted += 1
        for warning in set(warnings) if warnings else ():
            self._warnings.setdefault(warning, {"rows": 0, "first": row})["rows"] += 1

    def summary(self) -> dict[str, Any]:
        counts = {"accepted": self._accepted, "rejected": self._rejects.rows}
        warnings = {"warnings": self._warnings} if self._warnings else {}
        return {**counts, "reasons": dict(self._reasons), **warnings}
