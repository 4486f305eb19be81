"""The overlay: files that hold the pictures which some of Zebra-CoT's shards lack."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from mm_assets.errors import RowRejected, ShardChanged, ShardError
from mm_assets.io.folder import Folder
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Record
from mm_assets.sources.facts import OverlayFacts, PartitionFacts
from mm_assets.sources.identity import config_of, matches
from mm_assets.sources.layouts.base import as_text
from mm_assets.sources.layouts.zebra import TEXT_COLUMNS, Zebra
from mm_assets.sources.shard_file import ShardFile

_WAY_OUT = "Use the overlay that was published with this revision of the source."


class Overlay:
    def __init__(
        self, settings: Settings, folder: Folder | None, open_file: Callable[..., ShardFile]
    ) -> None:
        """`open_file` takes a folder, a path and the file's name in messages."""
        self._settings, self.folder, self._open = settings, folder, open_file
        self._zebra = Zebra(settings)

    def path_for(self, shard: str) -> str | None:
        """None for a shard whose config has no overlay."""
        config = config_of(shard)
        if not matches(config, self._settings.overlay_configs):
            return None
        try:
            named = self.folder.only_file if self.folder else None
        except OSError as error:
            raise ShardError(f"The overlay of {shard} is out of reach: {error}") from error
        name = posixpath.basename(shard)
        return named or self._settings.overlay_path.format(name=name, config=config, path=shard)

    def facts_for(self, facts: PartitionFacts) -> OverlayFacts | None:
        """None for a shard that needs no overlay."""
        own, settings = self._zebra.keys(facts.columns), self._settings
        lacking = [key for key in settings.overlay_required_columns if key.casefold() not in own]
        if facts.layout != Zebra.name or not lacking or not (path := self.path_for(facts.own_path)):
            return None
        file = self._file(path, facts)
        offered = self._zebra.keys(file.outline().columns) - own - TEXT_COLUMNS.keys()
        taken = [key for key in offered if fnmatchcase(key, settings.overlay_columns.casefold())]
        if not taken:
            raise ShardError(
                f"{file.name} adds no column to {facts.path}, which lacks {lacking[0]}. "
                "Check the settings overlay and overlay_columns."
            )
        return OverlayFacts(
            path=path,
            sha256=file.sha256(),
            columns=sorted(taken, key=lambda key: (len(key), key)),
            pictures_sha256=file.pictures(0).sha256,
        )

    def same_file(self, facts: PartitionFacts, overlay: OverlayFacts) -> ShardFile:
        file = self._file(overlay.path, facts)
        if file.sha256() != overlay.sha256:
            raise ShardChanged(file.name)
        return file

    def require_same_text(self, shard: ShardFile, extra: ShardFile, rows: int) -> None:
        streams = (
            file.records(range(rows), self._zebra.picture_fields(tuple(file.outline().columns)))
            for file in (shard, extra)
        )
        for ours, theirs in zip(*streams, strict=True):
            for key, column in TEXT_COLUMNS.items():
                # A row that cannot be read is rejected, so it takes nothing from the overlay.
                if self._text(ours, key) not in (None, self._text(theirs, key)):
                    raise ShardError(
                        f"{extra.name} differs from {shard.name} at row {ours.number} in the "
                        f"column {column!r}. {_WAY_OUT}"
                    )

    def completed(
        self, records: Iterable[Record], extras: Iterable[Record], keys: Sequence[str]
    ) -> Iterator[Record]:
        for ours, theirs in zip(records, extras, strict=True):
            taken = (name for name in theirs.fields if self._zebra.keys([name]).intersection(keys))
            yield replace(ours, fields={**ours.fields, **{n: theirs.fields[n] for n in taken}})

    def _file(self, path: str, facts: PartitionFacts) -> ShardFile:
        if self.folder is None:
            raise ShardError(
                f"{facts.path} lacks image columns that it must take from an overlay, and none is "
                f"set. Pass --overlay with the folder that holds {path} (for Zebra-CoT, "
                "hf://datasets/multimodal-reasoning-lab/Graph-Algorithms), or take the config out "
                "of the setting overlay_configs."
            )
        file = self._open(self.folder, path, f"The overlay file {path}")
        if (theirs := sum(count for _, count, _ in file.outline().ranges)) != facts.rows:
            raise ShardError(
                f"{file.name} has {theirs:,} rows, and {facts.path} has {facts.rows:,}. {_WAY_OUT}"
            )
        return file

    def _text(self, record: Record, key: str) -> str | None:
        try:
            return None if record.fault else as_text(self._zebra.cells(record).get(key), key)
        except RowRejected:
            return None
