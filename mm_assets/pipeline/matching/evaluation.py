"""The rows of `eval_sets`. They are read for their questions and pictures, and never stored."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mm_assets.errors import MMAssetsError, RowRejected, SourceError
from mm_assets.io.digests import Memo, digest_json
from mm_assets.pipeline.matching.pictures import PictureIndex, read_thumbnails
from mm_assets.pipeline.matching.questions import QuestionIndex
from mm_assets.settings import Settings
from mm_assets.sources.containers import container_of, is_archive
from mm_assets.sources.facts import PartitionFacts
from mm_assets.sources.layouts.questions import Questions
from mm_assets.sources.rows import Row
from mm_assets.sources.source import Source
from mm_assets.sources.validation import MediaCheck
from mm_assets.threads import core_count, map_ahead, once
from mm_assets.wording import counted

_VERSION = 2
"""Of how rows are read."""
_PLACES = ("source", "image_root", "include")


@dataclass(frozen=True)
class EvalRow:
    part: int
    """Among `EvalSets.parts`."""
    row: int
    turns: list[str]
    pictures: list[list[str]]
    """The key, the digest of the pixels and the sketch of each."""
    fault: str | None
    """Why all or part of it could not be read."""


@dataclass(frozen=True)
class EvalIndex:
    rows: list[EvalRow]
    questions: QuestionIndex
    pictures: PictureIndex
    places: dict[str, tuple[EvalRow, str]]
    """The first row that has each picture, and its key there."""


class EvalSets:
    def __init__(self, settings: Settings, memo: Memo) -> None:
        self._settings, self._memo = settings, memo
        common = settings.pick("store", "decode", "max_image_pixels") | {"layout": Questions.name}
        self.sources = [
            Source(Settings.model_validate(common | one), memo) for one in settings.eval_sets
        ]

    def pinned(self) -> dict[str, Any]:
        pairs = zip(self._settings.eval_sets, self.sources, strict=True)
        return {"eval_sets": [table | source.pinned() for table, source in pairs]}

    def changed_at(self) -> float:
        times = (one.changed_at(shard.path) for one in self.sources for shard in one.shards())
        return max(times, default=0.0)

    @once
    def parts(self) -> list[tuple[int, PartitionFacts]]:
        """Each partition, after the number of its set."""
        found = []
        for number, source in enumerate(self.sources):
            try:
                keys = (k for s in source.shards() for k in source.partition_keys(s.path) or ())
                found += [(number, source.inspect(key)) for key in keys]
                _require_no_skipped_rows(source)
            except MMAssetsError as error:
                raise SourceError(f"In eval_sets, {self.location(number)}: {error}") from error
        return found

    def location(self, number: int) -> str:
        return self._settings.eval_sets[number]["source"]

    @once
    def digest(self) -> str:
        return digest_json(list(map(self._identity, range(len(self.parts())))))

    @once
    def index(self) -> EvalIndex:
        rows = [
            EvalRow(part, *row)
            for part in range(len(self.parts()))
            for row in self._memo.remember(
                ["eval", self._identity(part)], partial(self._read, part)
            )
        ]
        self._require_all_read(rows)
        places = {pixels: (row, key) for row in reversed(rows) for key, pixels, _ in row.pictures}
        sketches = {pixels: sketch for row in rows for _, pixels, sketch in row.pictures}
        questions = QuestionIndex((row.turns, [one[1] for one in row.pictures]) for row in rows)
        return EvalIndex(
            rows, questions, PictureIndex(sketches, partial(self._small, places)), places
        )

    def _require_all_read(self, rows: list[EvalRow]) -> None:
        """The copies of a row that is not read would stay in `train`."""
        for number in range(len(self.sources)):
            own = [row for row in rows if self.parts()[row.part][0] == number]
            if not own:
                raise SourceError(f"In eval_sets, {self.location(number)} has no rows.")
            if unread := [row for row in own if row.fault]:
                first = f"{self.parts()[unread[0].part][1].path}, row {unread[0].row}"
                raise SourceError(
                    f"In eval_sets, {len(unread):,} of {counted(len(own), 'row')} of "
                    f"{self.location(number)} cannot be read, so their copies could stay in train. "
                    f"The first is {first}: {str(unread[0].fault).rstrip('.')}. Mend or remove "
                    "those rows, or give the set as a table, with its image_root or columns."
                )

    def row(self, number: int, shard: str, row: int) -> Row:
        own = (facts for one, facts in self.parts() if (one, facts.path) == (number, shard))
        for facts in (facts for facts in own if 0 <= row - facts.first_row < facts.rows):
            (found,) = self.sources[number].rows(facts, None, [row], all_pictures=False)
            return found
        raise SourceError(f"{self.location(number)} no longer has {shard}, row {row}.")

    def _identity(self, part: int) -> list[Any]:
        number, facts = self.parts()[part]
        reading = self._settings.pick("decode", "max_image_pixels")
        table = self._settings.eval_sets[number]
        own = {name: value for name, value in table.items() if name not in _PLACES}
        return [_VERSION, number, facts.path, facts.digests, facts.description_sha256, own, reading]

    def _rows(self, part: int, only: Collection[int] | None = None) -> Iterator[Row]:
        number, facts = self.parts()[part]
        return self.sources[number].rows(facts, None, only)

    def _read(self, part: int) -> list[list[Any]]:
        check = MediaCheck(self._settings)

        def read(row: Row) -> list[Any]:
            pictures, fault = list[list[str | None]](), None
            try:
                conversation = row.conversation()
            except RowRejected as rejected:
                return [row.number, [], pictures, rejected.detail]
            for picture in conversation.media:
                try:
                    facts = check.describe(row, picture)
                    pictures.append([picture.key, facts.pixels_sha256, facts.sketch])
                except RowRejected as rejected:
                    fault = f"{picture.key}: {rejected.detail}"
            turns = [" ".join(message.texts) for message in conversation.messages]
            return [row.number, turns, pictures, fault]

        return list(map_ahead(read, self._rows(part), core_count(), 4 * core_count()))

    def _small(
        self, places: dict[str, tuple[EvalRow, str]], pixels: Collection[str]
    ) -> dict[str, np.ndarray]:
        wanted: dict[int, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
        for one in pixels:
            row, key = places[one]
            wanted[row.part][row.row][key] = one
        found: dict[str, np.ndarray] = {}
        for part, rows in wanted.items():
            shard = self.parts()[part][1].path
            found |= read_thumbnails(self._rows(part, rows), rows, self._settings.decode, shard)
        return found


def _require_no_skipped_rows(source: Source) -> None:
    """A lone object describes its set, and an archive usually remains from its pictures."""
    for path, (_, rows) in source.skipped_rows().items():
        if rows > 1 or not (container_of(path) or is_archive(path)):
            raise SourceError(
                f"{path} {source.skipped[path]} Copies of its rows could stay in train. If it "
                "holds no evaluation rows, name the set's other files one by one."
            )
