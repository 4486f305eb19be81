"""Finds the rows of each kind that fit a choice."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError, SettingsError
from mm_assets.pipeline.choosing import where
from mm_assets.report.choice import Choice
from mm_assets.report.listing import KINDS, Listing
from mm_assets.report.marking import matches
from mm_assets.report.texts import rows_saying, source_fields
from mm_assets.store.formats.tables import read_table
from mm_assets.threads import once
from mm_assets.wording import counted

_ID = re.compile(r"[0-9a-f]{8,24}")
_PLACE = ["dataset", "config", "shard", "row"]
_REMEMBERED = 8
_MOST_CHARACTERS = 200_000_000
_CONDITION_SECONDS = 30.0


@dataclass(frozen=True)
class Found:
    numbers: Mapping[str, np.ndarray]
    """For each kind, and for `overlaps` among the left-out rows."""
    fitting: np.ndarray
    """A flag for each position."""
    gaps: Sequence[str]
    """What the search could not look at."""


class Search:
    """It remembers its last few passes over the store, so that turning a page makes none."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self._saying = lru_cache(_REMEMBERED)(self._scan)
        self._holding = lru_cache(_REMEMBERED)(self._test)
        self._rejected: dict[int, dict[int, str]] = {}
        self._room = _MOST_CHARACTERS

    def find(self, choice: Choice) -> Found:
        listing, gaps = self.listing, []
        choice.require_known(listing.subject)
        scope = tuple(
            number
            for number, one in enumerate(listing.partitions)
            if choice.dataset in (None, "", one.shard.dataset)
            and choice.config in (None, "", one.shard.config)
            and choice.shard in (None, "", one.shard.path, one.key)
        )
        fitting = listing.flags(listing.spans[number] for number in scope)
        if choice.row is not None:
            fitting &= self._having("row", lambda rows: pc.equal(rows, choice.row))
        if choice.split:
            fitting &= self._having("split", lambda splits: pc.equal(splits, choice.split))
        if choice.reason:
            fitting &= self._having("reason", lambda reasons: pc.equal(reasons, choice.reason))
        if choice.ids:
            fitting &= reduce(np.logical_or, map(self._with_id, choice.ids))
        if choice.where:
            holding, untested = self._holding(choice.where)
            if count := np.count_nonzero(untested & fitting):
                gaps.append(
                    f"The condition was not tested on {counted(int(count), 'rejected row')}. Such "
                    "a row has only the columns dataset, config, shard and row."
                )
            fitting &= holding
        if text := " ".join((choice.text or "").split()):
            saying, unread = self._saying(text, scope)
            if count := np.count_nonzero(unread & fitting):
                gaps.append(
                    f"The text of {counted(int(count), 'rejected row')} was not searched: the "
                    "source is out of reach or has changed, or the text could be excluded."
                )
            fitting &= saying | self._with_id(text) if _ID.fullmatch(text.lower()) else saying
        # A release goes on listing a sample that was excluded later.
        samples = listing.positions["samples"]
        fitting[samples] &= ~listing.hidden[samples]
        numbers: dict[str, np.ndarray] = {
            kind: np.flatnonzero(fitting[listing.positions[kind]]) for kind in KINDS
        }
        overlaps = pc.equal(listing.tables["left-out"]["reason"], "eval_overlap").to_numpy()
        numbers["overlaps"] = numbers["left-out"][overlaps[numbers["left-out"]]]
        return Found(numbers, fitting, gaps)

    def counts(self, found: Found | None = None) -> dict[str, int]:
        """For each list. Leaks count only once they have been looked for."""
        found = found or self.find(Choice())
        leaks = {"leaks": self.leaks(found)} if self.listing.found_leaks else {}
        return {name: len(numbers) for name, numbers in {**found.numbers, **leaks}.items()}

    def leaks(self, found: Found) -> np.ndarray:
        """The numbers of the leaks of which either side fits."""
        return np.flatnonzero(found.fitting[self._leaking()].any(axis=0))

    @once
    def _leaking(self) -> np.ndarray:
        listing, leaks = self.listing, self.listing.leaks().found
        ids = [one.sample_id for one in leaks] + [one.train_sample_id for one in leaks]
        return listing.positions["samples"][listing.numbers_of("samples", ids)].reshape(2, -1)

    def _having(
        self, column: str, test: Callable[[pa.ChunkedArray], pa.ChunkedArray]
    ) -> np.ndarray:
        listing = self.listing
        return listing.flags(
            listing.positions[kind][test(table[column]).to_numpy()]
            for kind, table in listing.tables.items()
            if column in table.column_names
        )

    def _with_id(self, start: str) -> np.ndarray:
        return self._having("sample_id", lambda ids: pc.starts_with(ids, start.strip().lower()))

    def _test(self, condition: str) -> tuple[np.ndarray, np.ndarray]:
        """The rows that meet it, and the rejected rows if it names a column that they lack."""
        listing, subject = self.listing, self.listing.subject
        holding, rejects = listing.flags([]), listing.positions["rejects"]
        if subject.partitions:
            holds = where.holds(subject.store, subject.partitions, condition, _CONDITION_SECONDS)
            holding[self._tokenized()[holds]] = True
        holding &= ~listing.hidden
        try:
            holding[rejects] = where.holds_in(self._places(), condition, _PLACE, _CONDITION_SECONDS)
        except SettingsError:
            return holding, listing.flags([rejects])
        return holding, listing.flags([])

    def _places(self) -> pa.Table:
        """Of the rejected rows."""
        rejects, shards = self.listing.tables["rejects"], [p.shard for p in self.listing.partitions]
        own = pc.index_in(rejects["shard"], pa.array([one.path for one in shards]))
        datasets = pa.array([one.dataset for one in shards]).take(own)
        configs = pa.array([one.config for one in shards]).take(own)
        return pa.table([datasets, configs, rejects["shard"], rejects["row"]], _PLACE)

    @once
    def _tokenized(self) -> np.ndarray:
        """The position of each sample, listed or not."""
        listing, subject = self.listing, self.listing.subject

        def positions(number: int) -> np.ndarray:
            table = read_table(subject.store, subject.partitions[number].file("samples"), ["row"])
            return listing.starts[number] + table[0].to_numpy()

        return np.concatenate(list(listing.each(positions, range(len(subject.partitions)))))

    def _scan(self, text: str, scope: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The rows that say it, and the rejected rows whose text could not be looked at."""
        listing, store = self.listing, self.listing.subject.store
        saying, unread = listing.flags([]), listing.flags([])

        def scan(number: int) -> None:
            start, partition = listing.starts[number], listing.partitions[number]
            saying[start + rows_saying(store, partition, text)] = True
            if partition.receipts["validated_rows"].summary["rejected"]:
                for row, said in self._rejected_texts(number).items():
                    saying[start + row] = said is not None and bool(matches(said, text))
                    unread[start + row] = said is None or listing.hidden[start + row]

        list(listing.each(scan, scope))
        saying &= ~listing.hidden
        for column in ("reason", "detail"):
            said = self._having(column, lambda one: pc.match_substring(one, text, ignore_case=True))
            saying |= said & ~listing.excluded
        return saying, unread & ~listing.excluded

    def _rejected_texts(self, number: int) -> Mapping[int, str | None]:
        """Of the rows that validation rejected, which the store does not hold."""
        if number in self._rejected:
            return self._rejected[number]
        subject, partition = self.listing.subject, self.listing.partitions[number]
        rows = read_table(subject.store, partition.file("row_rejects"), ["row"])[0].to_pylist()
        try:
            fields = source_fields(subject, partition, rows).items()
        except MMAssetsError:
            return dict.fromkeys(rows)
        texts = {row: "\0".join(text or "" for _, text in own) for row, own in fields}
        self._room -= sum(map(len, texts.values()))
        if self._room > 0:
            self._rejected[number] = texts
        return texts
