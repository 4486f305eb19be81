"""The rows of `eval_sets`. They are read for their questions and pictures, and never stored."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mm_assets.errors import MMAssetsError, RowRejected, SourceError
from mm_assets.io.digests import Memo, digest_json
from mm_assets.io.listings import Listings
from mm_assets.pipeline.matching.pictures import PictureUses
from mm_assets.pipeline.matching.prompts import Prompts, ShardPrompts
from mm_assets.settings import Settings
from mm_assets.sources.containers import container_of, is_archive
from mm_assets.sources.facts import PartitionFacts
from mm_assets.sources.layouts.questions import Questions
from mm_assets.sources.rows import Row
from mm_assets.sources.source import Source
from mm_assets.sources.validation import MediaCheck
from mm_assets.threads import core_count, map_ahead, once
from mm_assets.wording import counted

_VERSION = 3
"""Of how rows are read."""
_PLACES = ("source", "image_root", "include")
_USE = pa.struct({"row": pa.int64(), **dict.fromkeys(("key", "pixels", "sketch"), pa.string())})

_Read = list[Any]
"""A row's number, its turns, its pictures as in `_USE`, and why any of it could not be read."""


class EvalSets:
    def __init__(self, settings: Settings, memo: Memo, listings: Listings | None = None) -> None:
        self._settings, self._memo = settings, memo
        common = settings.pick("store", "decode", "max_image_pixels") | {"layout": Questions.name}
        self.sources = [
            Source(Settings.model_validate(common | one), memo, listings)
            for one in settings.eval_sets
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
    def prompts(self) -> Prompts:
        """The `part` of each is its place among `parts`."""
        read = [
            self._memo.remember(["eval", self._identity(part)], partial(self._read, part))
            for part in range(len(self.parts()))
        ]
        self._require_all_read(read)
        parts = (self._as_prompts(part, rows) for part, rows in enumerate(read))
        return Prompts((part, part.rows) for part in parts)

    def _as_prompts(self, part: int, rows: list[_Read]) -> ShardPrompts:
        uses = [(row, *picture) for row, _, pictures, _ in rows for picture in pictures]
        table = pa.Table.from_struct_array(pa.array(uses, _USE))
        shard, turns = self.parts()[part][1].path, {row: said for row, said, *_ in rows}
        pictures = PictureUses(table, shard, self._settings, partial(self._rows, part))
        return ShardPrompts(np.array(list(turns), np.int64), pictures, lambda _: turns)

    def _require_all_read(self, read: list[list[_Read]]) -> None:
        """The copies of a row that is not read would stay in `train`."""
        for number in range(len(self.sources)):
            own = [
                (facts.path, row, fault)
                for (owner, facts), rows in zip(self.parts(), read, strict=True)
                for row, *_, fault in (rows if owner == number else ())
            ]
            if not own:
                raise SourceError(f"In eval_sets, {self.location(number)} has no rows.")
            if unread := [f"{path}, row {row}: {fault}" for path, row, fault in own if fault]:
                raise SourceError(
                    f"In eval_sets, {len(unread):,} of {counted(len(own), 'row')} of "
                    f"{self.location(number)} cannot be read, so their copies could stay in train. "
                    f"The first is {unread[0].rstrip('.')}. Mend or remove "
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
        reading = self._settings.pick("decode", "max_image_pixels", "video_fps")
        table = self._settings.eval_sets[number]
        own = {name: value for name, value in table.items() if name not in _PLACES}
        return [_VERSION, number, facts.path, facts.digests, facts.description_sha256, own, reading]

    def _rows(self, part: int, only: Collection[int] | None = None) -> Iterator[Row]:
        number, facts = self.parts()[part]
        return self.sources[number].rows(facts, None, only)

    def _read(self, part: int) -> list[_Read]:
        check = MediaCheck(self._settings)

        def read(row: Row) -> _Read:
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


def _require_no_skipped_rows(source: Source) -> None:
    """A lone object describes its set, and an archive usually remains from its pictures."""
    for path, (_, rows) in source.skipped_rows().items():
        if rows > 1 or not (container_of(path) or is_archive(path)):
            raise SourceError(
                f"{path} {source.skipped[path]} Copies of its rows could stay in train. If it "
                "holds no evaluation rows, name the set's other files one by one."
            )
