"""Which of a source's files are shards, and why the others are not."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from mm_assets.errors import ShardError, SourceError
from mm_assets.io.folder import Folder
from mm_assets.settings import Settings
from mm_assets.sources.containers import container_of, is_always_a_shard, is_data
from mm_assets.sources.identity import config_of
from mm_assets.sources.layouts import Layouts
from mm_assets.sources.overlay import matches
from mm_assets.sources.shard_file import ShardFile
from mm_assets.wording import printable

_SHOWN = 10


def data_sizes(folder: Folder, settings: Settings) -> dict[str, int]:
    """Of the files whose names say that they may hold rows, sorted, with `include` applied."""
    others = [place for place in (settings.overlay, settings.store) if place]
    others += [
        table["source"]
        for table in (*settings.eval_sets, *settings.datasets.values())
        if "source" in table
    ]
    try:
        sizes = folder.sizes(is_data, [place for place in others if place != settings.source])
    except FileNotFoundError as error:
        raise SourceError(
            f"The source {settings.source} does not exist. Check --source."
        ) from error
    except OSError as error:
        raise SourceError(
            f"The source {settings.source} cannot be listed: {str(error).rstrip('.')}. "
            "Check --source and the access to it."
        ) from error
    configs, globs = dict.fromkeys(map(config_of, sorted(sizes))), settings.include
    for glob in globs if sizes else ():
        if not any(matches(config, [glob]) for config in configs):
            raise SourceError(
                f"{glob!r} in the setting include picks no config. "
                f"The source has {', '.join(map(repr, configs))}."
            )
    return {p: sizes[p] for p in sorted(sizes) if not globs or matches(config_of(p), globs)}


def strays(
    paths: Collection[str],
    settings: Settings,
    layouts: Layouts,
    open_file: Callable[[str], ShardFile],
) -> dict[str, str]:
    """Each file to skip, and why, worded to follow its name."""
    doubtful = [path for path in paths if not is_always_a_shard(path)]
    for path in paths:
        if is_always_a_shard(path) and printable(path) != path:
            raise SourceError(f"The name {printable(path)} is not UTF-8. Rename the file.")
    zebra = (is_first_release(open_file, path) for path in paths if is_always_a_shard(path))
    if doubtful and not settings.layout and any(zebra):
        beside = "lies beside Zebra-CoT shards. To read it, give it a source of its own."
        return dict.fromkeys(doubtful, beside)
    return {path: why for path in doubtful if (why := _why_stray(path, layouts, open_file))}


def is_first_release(open_file: Callable[[str], ShardFile], path: str) -> bool | None:
    """None where it cannot be told. The plan reports such a shard."""
    with suppress(ShardError):
        return layout.first_release if (layout := open_file(path).layout()) else None
    return None


def nothing_to_read(source: str | None, skipped: Mapping[str, str]) -> SourceError:
    found = [f"{path} {why}" for path, why in skipped.items()]
    more = [f"{len(found) - _SHOWN:,} more files were skipped."] if len(found) > _SHOWN else []
    way_out = "Point --source at Parquet, Arrow, JSON, JSON Lines, CSV, TSV or WebDataset files."
    heading = f"The source {source} holds no shard."
    return SourceError("\n".join([heading, *(found[:_SHOWN] or [way_out]), *more]))


def _why_stray(path: str, layouts: Layouts, open_file: Callable[[str], ShardFile]) -> str | None:
    if printable(path) != path:
        return "has a name that is not UTF-8. Rename it."
    if container_of(path) is None:
        return "is not in a format that is read. Unpack or convert it."
    try:
        head = open_file(path).head()
    except ShardError:
        return None  # It cannot be reached, which must fail the build and not shrink the cache.
    if head.columns is None:
        return None if head.damaged else head.fault or "has no rows."
    return None if layouts.fitting(head.columns) else layouts.misfit(head.columns)
