"""The overlay: files that hold the pictures which some of Zebra-CoT's shards lack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from mm_assets.errors import RowRejected, ShardChanged, ShardError
from mm_assets.sources.containers.base import Record
from mm_assets.sources.dataset import Dataset
from mm_assets.sources.facts import OverlayFacts, PartitionFacts
from mm_assets.sources.layouts.base import as_text
from mm_assets.sources.layouts.zebra import TEXT_COLUMNS, Zebra
from mm_assets.sources.shard_file import ShardFile

_WAY_OUT = "Use the overlay that was published with this revision of the source."


def overlay_of(dataset: Dataset, facts: PartitionFacts) -> OverlayFacts | None:
    if facts.layout != Zebra.name or not (path := dataset.overlay_path(facts.own_path)):
        return None
    settings, zebra = dataset.settings, Zebra(dataset.settings)
    own = zebra.keys(facts.columns)
    if not (lacking := [k for k in settings.overlay_required_columns if k.casefold() not in own]):
        return None
    file = _file(dataset, facts, path)
    offered = zebra.keys(file.outline().columns) - own - TEXT_COLUMNS.keys()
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


class Overlay:
    """The file that completes one shard, with the very bytes that `recorded` describes."""

    def __init__(self, dataset: Dataset, facts: PartitionFacts, recorded: OverlayFacts) -> None:
        self.file, self._keys = _file(dataset, facts, recorded.path), set(recorded.columns)
        self._zebra = Zebra(dataset.settings)
        if self.file.sha256() != recorded.sha256:
            raise ShardChanged(self.file.name)

    def require_same_text(self, shard: ShardFile, rows: int) -> None:
        streams = (
            file.records(range(rows), self._zebra.picture_fields(tuple(file.outline().columns)))
            for file in (shard, self.file)
        )
        for ours, theirs in zip(*streams, strict=True):
            for key, column in TEXT_COLUMNS.items():
                # A row that cannot be read is rejected, so it takes nothing from the overlay.
                if self._text(ours, key) not in (None, self._text(theirs, key)):
                    raise ShardError(
                        f"{self.file.name} differs from {shard.name} at row {ours.number} in the "
                        f"column {column!r}. {_WAY_OUT}"
                    )

    def completed(self, shard: ShardFile, numbers: Sequence[int]) -> Iterator[Record]:
        for ours, theirs in zip(shard.records(numbers), self.file.records(numbers), strict=True):
            taken = (name for name in theirs.fields if self._zebra.keys([name]) & self._keys)
            yield replace(ours, fields={**ours.fields, **{n: theirs.fields[n] for n in taken}})

    def _text(self, record: Record, key: str) -> str | None:
        try:
            return None if record.fault else as_text(self._zebra.cells(record).get(key), key)
        except RowRejected:
            return None


def _file(dataset: Dataset, facts: PartitionFacts, path: str) -> ShardFile:
    if (file := dataset.overlay_file(path)) is None:
        raise ShardError(
            f"{facts.path} lacks image columns that it must take from an overlay, and none is "
            f"set. Point --overlay at the folder that holds {path} (for Zebra-CoT, "
            "hf://datasets/multimodal-reasoning-lab/Graph-Algorithms), or take the config out "
            "of the setting overlay_configs."
        )
    if (theirs := sum(count for _, count, _ in file.outline().ranges)) != facts.rows:
        raise ShardError(
            f"{file.name} has {theirs:,} rows, and {facts.path} has {facts.rows:,}. {_WAY_OUT}"
        )
    return file
