"""Which of a source's files are shards, and why the others are not."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from posixpath import dirname, join

from mm_assets.errors import ShardError, SourceError
from mm_assets.io.digests import Memo
from mm_assets.io.folder import Folder
from mm_assets.settings import Settings
from mm_assets.sources.captions import CaptionLines, captioned_folders, is_caption_name
from mm_assets.sources.containers import CAPTIONS, container_of, is_always_a_shard, looks_like_data
from mm_assets.sources.identity import config_of, doubtful_split_names, matches
from mm_assets.sources.pictures.values import is_picture_name
from mm_assets.sources.shard_file import ShardFile
from mm_assets.sources.side_files import SavedDatasets, stores_among
from mm_assets.wording import printable

_NEIGHBOUR = "lies beside Zebra-CoT shards. To read it, give it a source of its own."
_SHOWN = 10
_BESIDE_ROWS = (
    "may be the captions of the pictures there, which are read only in a source with no other "
    "shard. To read them, make their folder a dataset of its own."
)


@dataclass(frozen=True)
class Listing:
    """What names and side files tell, with `include` applied. Paths are the source's own."""

    sizes: dict[str, int]
    """Of the files that may hold rows."""
    unlisted: dict[str, str]
    """Those of them that a saved dataset does not count as its data, each with the reason."""
    captions: dict[str, CaptionLines]
    """The folders of pictures with a caption each, by the name of their shard."""
    doubtful_splits: dict[str, str]
    """As `doubtful_split_names`."""


def list_source(folder: Folder, settings: Settings, memo: Memo) -> Listing:
    try:
        sizes, unlisted, captioned = _find(folder, settings)
    except FileNotFoundError as error:
        raise SourceError(
            f"The source {settings.source} does not exist. Check --source."
        ) from error
    except OSError as error:
        raise SourceError(
            f"The source {settings.source} cannot be listed: {str(error).rstrip('.')}. "
            "Check --source and the access to it."
        ) from error
    paths, globs = sorted([*sizes, *captioned]), settings.include
    configs = dict.fromkeys(map(config_of, paths))
    for glob in globs if paths else ():
        if not any(matches(config, [glob]) for config in configs):
            raise SourceError(
                f"{glob!r} in the setting include picks no config. "
                f"The source has {', '.join(map(repr, configs))}."
            )
    kept = [path for path in paths if not globs or matches(config_of(path), globs)]
    return Listing(
        {path: sizes[path] for path in kept if path in sizes},
        {path: unlisted[path] for path in kept if path in unlisted},
        {p: CaptionLines(folder, p, captioned[p], memo) for p in kept if p in captioned},
        doubtful_split_names(paths),
    )


def _find(
    folder: Folder, settings: Settings
) -> tuple[dict[str, int], dict[str, str], dict[str, list[str]]]:
    others = [place for place in (settings.overlay, settings.store) if place]
    others += [
        table["source"]
        for table in (*settings.eval_sets, *settings.datasets.values())
        if "source" in table
    ]
    pictures, texts = list[str](), list[str]()

    def wanted(path: str) -> bool:
        """Only notes pictures and texts, since asking for a million sizes would be slow."""
        if is_picture_name(path):
            pictures.append(path)
            return False
        if is_caption_name(path):
            texts.append(path)
        return looks_like_data(path)

    sizes = folder.sizes(wanted, [place for place in others if place != settings.source])
    if folder.only_file:
        return sizes, {}, {}
    if "" in (stores := stores_among(folder, sizes)):
        raise SourceError(f"The source {settings.source} is a store. Point --source at the data.")
    paths = [path for path in sizes if not path.startswith(stores)]
    saved = SavedDatasets(folder, paths)
    # A listed file that is missing stays, to fail by name.
    sizes = {p: sizes.get(p, 0) for p in (*paths, *saved.listed) if not saved.is_side_file(p)}
    unlisted = {path: why for path in sizes if (why := saved.why_unlisted(path))}
    return (
        sizes,
        unlisted,
        captioned_folders(pictures, (t for t in texts if not t.startswith(stores))),
    )


def strays(
    found: Listing, settings: Settings, open_file: Callable[[str], ShardFile]
) -> dict[str, str]:
    """Each file to skip, and why, worded to follow its name."""
    paths = [path for path in found.sizes if path not in found.unlisted]
    doubtful = [path for path in paths if not is_always_a_shard(path)]
    for path in paths:
        if is_always_a_shard(path) and printable(path) != path:
            raise SourceError(f"The name {printable(path)} is not UTF-8. Rename the file.")
    if doubtful and not settings.layout and any(_skips_neighbours(p, open_file) for p in paths):
        skipped = dict.fromkeys(doubtful, _NEIGHBOUR)
    else:
        skipped = {path: why for path in doubtful if (why := _why_stray(path, open_file))}
    # Beside rows, such texts are more often the labels or the OCR of the rows' pictures.
    has_rows = len(paths) > len(skipped)
    for path in found.captions:
        if why := _BESIDE_ROWS if has_rows else _why_stray(path, open_file):
            skipped[path] = why
    return dict(sorted((skipped | found.unlisted).items()))


def has_countable_rows(found: Listing, path: str, why: str) -> bool:
    """Whether a skipped file can be opened, and was not skipped on purpose."""
    if why == _NEIGHBOUR or path in found.unlisted or path not in found.sizes:
        return False
    # img2dataset writes each picture's origin into a .json beside its caption.
    is_sidecar = path.endswith(".json") and join(dirname(path), CAPTIONS) in found.captions
    return not is_sidecar and printable(path) == path and container_of(path) is not None


def nothing_to_read(source: str | None, skipped: Mapping[str, str]) -> SourceError:
    found = [f"{path} {why}" for path, why in skipped.items()]
    more = [f"{len(found) - _SHOWN:,} more files were skipped."] if len(found) > _SHOWN else []
    way_out = (
        "Point --source at Parquet, Arrow, JSON, JSON Lines, CSV, TSV or WebDataset files, "
        "or at pictures with a .txt each."
    )
    heading = f"The source {source} holds no shard."
    return SourceError("\n".join([heading, *(found[:_SHOWN] or [way_out]), *more]))


def _skips_neighbours(path: str, open_file: Callable[[str], ShardFile]) -> bool:
    with suppress(ShardError):  # The plan reports such a shard.
        layout = open_file(path).layout() if is_always_a_shard(path) else None
        return bool(layout and layout.skips_neighbours)
    return False


def _why_stray(path: str, open_file: Callable[[str], ShardFile]) -> str | None:
    if printable(path) != path:
        return "has a name that is not UTF-8. Rename it."
    if container_of(path) is None:
        return "is not in a format that is read. Unpack or convert it."
    try:
        file = open_file(path)
        head, layouts = file.head(), file.layouts
    except ShardError:
        return None  # It cannot be reached, which must fail the build and not shrink the cache.
    if head.columns is None:
        return None if head.damaged else head.fault or "has no rows."
    return None if layouts.fitting(head.columns) else layouts.misfit(head.columns)
