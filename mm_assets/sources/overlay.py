"""When a shard needs an overlay, what it takes from it, and whether the two agree."""

import posixpath
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from mm_assets.errors import ShardError
from mm_assets.settings import Settings
from mm_assets.sources.columns import TEXT_COLUMNS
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
    if overlay.outline.rows != rows:
        raise ShardError(
            f"{overlay.name} has {overlay.outline.rows:,} rows, and {shard} has {rows:,}. "
            f"{_WAY_OUT}"
        )


def require_same_text(shard: ShardFile, overlay: ShardFile) -> None:
    pairs = zip(shard.rows(TEXT_COLUMNS, None), overlay.rows(TEXT_COLUMNS, None), strict=True)
    for ours, theirs in pairs:
        if ours.fault:
            continue  # The row is rejected, so it takes nothing from the overlay.
        for key, column in TEXT_COLUMNS.items():
            if ours.texts.get(key) != theirs.texts.get(key):
                raise ShardError(
                    f"{overlay.name} differs from {shard.name} at row {ours.number} in the "
                    f"column {column!r}. {_WAY_OUT}"
                )
