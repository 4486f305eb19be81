"""When a Zebra-CoT shard needs an overlay, what it takes from it, and whether the two agree."""

import posixpath
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from mm_assets.errors import RowRejected, ShardError
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.base import as_text
from mm_assets.sources.layouts.zebra import TEXT_COLUMNS, Zebra
from mm_assets.sources.shard_file import ShardFile

_WAY_OUT = "Use the overlay that was published with this revision of the source."


def matches(config: str, globs: Iterable[str]) -> bool:
    # A config's own name always picks it, even if it holds a bracket.
    return any(config == glob or fnmatchcase(config, glob) for glob in globs)


def overlay_path(path: str, config: str, settings: Settings) -> str:
    return settings.overlay_path.format(name=posixpath.basename(path), config=config, path=path)


def lacking(keys: Collection[str], settings: Settings) -> list[str]:
    return [key for key in settings.overlay_required_columns if key.casefold() not in keys]


def taken_columns(own: Collection[str], offered: Iterable[str], settings: Settings) -> list[str]:
    images = (key for key in offered if key not in own and key not in TEXT_COLUMNS)
    taken = [key for key in images if fnmatchcase(key, settings.overlay_columns.casefold())]
    return sorted(taken, key=lambda key: (len(key), key))


def require_same_length(shard: str, rows: int, overlay: ShardFile) -> None:
    if (theirs := sum(count for _, count, _ in overlay.outline().ranges)) != rows:
        raise ShardError(
            f"{overlay.name} has {theirs:,} rows, and {shard} has {rows:,}. {_WAY_OUT}"
        )


def require_same_text(shard: ShardFile, overlay: ShardFile, rows: int, zebra: Zebra) -> None:
    streams = (
        file.records(range(rows), zebra.picture_fields(tuple(file.outline().columns)))
        for file in (shard, overlay)
    )
    for ours, theirs in zip(*streams, strict=True):
        for key, column in TEXT_COLUMNS.items():
            # A row that cannot be read is rejected, so it takes nothing from the overlay.
            if _text(zebra, ours, key) not in (None, _text(zebra, theirs, key)):
                raise ShardError(
                    f"{overlay.name} differs from {shard.name} at row {ours.number} in the "
                    f"column {column!r}. {_WAY_OUT}"
                )


def _text(zebra: Zebra, record: Record, key: str) -> str | None:
    try:
        return None if record.fault else as_text(zebra.cells(record).get(key), key)
    except RowRejected:
        return None
