"""One dataset's folders, wherever they lie: which files are shards, and why the others are not."""

from contextlib import suppress
from posixpath import basename, dirname, join
from typing import Any, NamedTuple

from mm_assets.errors import SettingsError, ShardError, SourceError
from mm_assets.io.digests import Memo
from mm_assets.io.folder import Folder
from mm_assets.io.hub import HubFolder
from mm_assets.io.listings import Listings
from mm_assets.io.local import LocalFolder
from mm_assets.io.locations import open_folder
from mm_assets.settings import Settings
from mm_assets.sources import containers, identity
from mm_assets.sources.captions import CaptionLines, captioned_folders, is_caption_name
from mm_assets.sources.containers.base import Unreadable
from mm_assets.sources.facts import Shard
from mm_assets.sources.layouts import Layouts
from mm_assets.sources.layouts.questions import Questions
from mm_assets.sources.memory.folder import StoredFolder
from mm_assets.sources.pictures.files import pictures_changed_at
from mm_assets.sources.pictures.roots import homes_of
from mm_assets.sources.pictures.values import is_clip_name, is_picture_name
from mm_assets.sources.shard_file import ShardFile
from mm_assets.sources.side_files import Descriptions, data_files
from mm_assets.store.source import is_stored
from mm_assets.threads import once
from mm_assets.wording import printable

_SHOWN = 10
_NEIGHBOUR = "lies beside Zebra-CoT shards. To read it, give it a source of its own."
_BESIDE_ROWS = (
    "may be the captions of the files there, which are read only in a source with no other "
    "shard. To read them, make their folder a dataset of its own."
)
_NO_REPLIES = (
    "has prompts and no field of replies, though other files have replies. Name that field in the "
    'setting columns, as in columns = {completion = "solution"}, or write the reply with '
    "reply_template. If its prompts are only to be answered, give the file a held-out name, such "
    "as test, or a source of its own with layout=prompt_only."
)
_WHAT_IS_READ = (
    "Point --source at Parquet, Arrow, JSON, JSON Lines, CSV, TSV or WebDataset files, "
    "or at pictures or clips with a .txt each."
)


class _Listing(NamedTuple):
    """What names and side files tell, before `include` is applied."""

    sizes: dict[str, int]
    """Of the files that may hold rows."""
    unlisted: dict[str, str]
    """The data files that a saved dataset does not count as its own, each with the reason."""
    captions: dict[str, CaptionLines]
    """The folders of pictures with a caption each, by the name of their shard."""


class Dataset:
    """Its folder is listed once. A path called `own` counts from there, and lacks the `prefix`."""

    def __init__(
        self, name: str, settings: Settings, memo: Memo, listings: Listings | None
    ) -> None:
        if settings.source is None:
            raise SettingsError(
                "No source is set. Point --source at the data, or set source in mm-assets.toml."
            )
        self.name, self.settings, self._memo = name, settings, memo
        self.prefix, self.layouts = identity.prefix_of(name), Layouts(settings)
        self._held_out_layouts = Layouts(settings, held_out=True)
        self.folder: Folder = (
            StoredFolder(settings.source, settings.store)
            if is_stored(settings.source)
            else open_folder(settings.source, memo, listings)
        )
        self.overlay, self._image_root = (
            open_folder(place, memo, listings) if place else None
            for place in (settings.overlay, settings.image_root)
        )
        self.skipped: dict[str, str] = {}
        self._descriptions = Descriptions(self.folder)
        self._files: dict[str, ShardFile] = {}

    def shards(self) -> list[Shard]:
        sizes, _, captions = self._listing()
        strays = self._strays(included := self._included())
        self.skipped = {printable(self.prefix + own): strays[own] for own in sorted(strays)}
        if shards := [
            self.shard(self.prefix + own, self.file(own).size if own in captions else sizes[own])
            for own in included
            if own not in strays
        ]:
            return shards
        lines = [f"{path} {why}" for path, why in self.skipped.items()] or [_WHAT_IS_READ]
        if len(lines) > _SHOWN:
            lines[_SHOWN:] = [f"{len(lines) - _SHOWN:,} more files were skipped."]
        raise SourceError("\n".join([f"The source {self.settings.source} holds no shard.", *lines]))

    def shard(self, path: str, size: int) -> Shard:
        config = identity.config_of(path, self.name)
        return Shard(path=path, config=config, size=size, dataset=self.name)

    def rank(self, path: str) -> tuple[str, int]:
        """Shards go by their names, but those from memory in the order of their rows."""
        if isinstance(self.folder, StoredFolder):
            return self.prefix, self.folder.order()[path.removeprefix(self.prefix)]
        return path, 0

    def count(self, path: str) -> tuple[str, int]:
        """A skipped file's config; and its rows, if they fit no layout."""
        own, (sizes, _, captions) = path.removeprefix(self.prefix), self._listing()
        # img2dataset writes each picture's origin into a .json beside its caption.
        is_sidecar = own.endswith(".json") and join(dirname(own), containers.CAPTIONS) in captions
        on_purpose = is_sidecar or own not in sizes or self.skipped[path] == _NEIGHBOUR
        counted = containers.container_of(own) and not on_purpose
        rows = self.file(own).rows_without_layout() if counted else 0
        return identity.config_of(path, self.name), rows

    def file(self, own: str) -> ShardFile:
        more = self._image_root, self._descriptions, self._captions(own)
        return self._open(self.prefix + own, self.folder, own, *more)

    def overlay_file(self, path: str) -> ShardFile | None:
        """None if no overlay is set."""
        return self._open(f"The overlay file {path}", self.overlay, path) if self.overlay else None

    def overlay_path(self, own: str) -> str | None:
        """Of a shard's file in the overlay. None if its config has no overlay."""
        settings, config = self.settings, identity.config_of(own)
        if not identity.matches(config, settings.overlay_configs):
            return None
        try:
            named = self.overlay.only_file if self.overlay else None
        except OSError as error:
            raise ShardError(f"The overlay of {own} is out of reach: {error}") from error
        return named or settings.overlay_path.format(name=basename(own), config=config, path=own)

    def pinned(self) -> dict[str, str]:
        """Each setting that names a Hub dataset, as the URL of the commit that is being read."""
        folders = {"source": self.folder, "overlay": self.overlay, "image_root": self._image_root}
        return {name: f.pinned() for name, f in folders.items() if isinstance(f, HubFolder)}

    def changed_at(self, key: str) -> float:
        key, folder = key.removeprefix(self.prefix), self.folder
        own, _ = identity.parse_partition_key(key)
        try:
            if (state := (self._captions(own) or folder).entry(own)) is None:
                return folder.emptied_at(own) if isinstance(folder, LocalFolder) else 0.0
            near = folder.homes() if isinstance(folder, StoredFolder) else homes_of(folder, own)
            homes = filter(None, {self._image_root, *(home.folder for home in near)})
            times = [state.changed_at, *(pictures_changed_at(f, key, self._memo) for f in homes)]
            if self.overlay and (path := self.overlay_path(own)):
                extra = self.overlay.entry(path)
                times.append(extra.changed_at if extra else 0.0)
        except OSError as error:
            raise ShardError(f"{own} or its overlay is out of reach: {error}") from error
        except Unreadable as error:
            raise ShardError(f"{own} {error}") from error
        return max(times)

    def require_plain_split_name(self, path: str) -> None:
        own, settings = path.removeprefix(self.prefix), self.settings
        if settings.source_splits is not None or settings.layout == Questions.name:
            return
        if (split := identity.held_out_split(own)) and (name := self._doubtful().get(own)):
            raise ShardError(
                f"{path} may or may not be held-out data, going by a word of the name {name!r}. "
                f"Set source_splits=true to send its rows to {split}, or source_splits=false to "
                "ignore all names. Renaming settles it too."
            )

    def require_replies(self, path: str) -> None:
        if self._misses_replies(path.removeprefix(self.prefix)):
            raise ShardError(f"{path} {_NO_REPLIES}")

    def _misses_replies(self, own: str) -> bool:
        """Among files to train on, one without replies more likely has them under another name."""
        file = self.file(own)
        alone = not file.layouts.held_out and file.layouts.lack_replies(file.head().columns or ())
        return alone and self._teaches()

    @once
    def _teaches(self) -> bool:
        """Whether any file that is not held out has replies."""
        listed = (own for own in self._included() if own not in self._listing().unlisted)
        splits = self.settings.source_splits
        return any(self._has_replies(o) for o in listed if not identity.is_held_out(o, splits))

    def _has_replies(self, own: str) -> bool | None:
        """None for a file that fits no layout."""
        with suppress(ShardError):  # The plan reports such a shard.
            if containers.container_of(own) and (layout := self.file(own).layout()):
                return layout.has_replies
        return None

    def _open(self, name: str, folder: Folder, path: str, *more: Any) -> ShardFile:
        """The same object while the file stays the same, so that it is looked at only once."""
        if (known := self._files.get(name)) and known.is_unchanged():
            return known
        if known:
            self._files.pop(name, None)
        held_out = identity.is_held_out(path, self.settings.source_splits)
        layouts = self._held_out_layouts if held_out else self.layouts
        file = ShardFile(folder, path, name, layouts, self._memo, *more)
        return self._files.setdefault(name, file)

    def _captions(self, own: str) -> CaptionLines | None:
        return self._listing().captions.get(own) if own.endswith(containers.CAPTIONS) else None

    @once
    def _listing(self) -> _Listing:
        folder, settings = self.folder, self.settings
        tables = (*settings.eval_sets, *settings.datasets.values())
        others = {settings.overlay, settings.store, *(table.get("source") for table in tables)}
        pictures, texts = list[str](), list[str]()

        def wanted(path: str) -> bool:
            """Only notes media and texts, since asking for a million sizes would be slow."""
            if is_picture_name(path) or is_clip_name(path):
                pictures.append(path)
                return False
            if is_caption_name(path):
                texts.append(path)
            return containers.looks_like_data(path)

        try:
            sizes = folder.sizes(wanted, [one for one in others if one and one != settings.source])
            if folder.only_file:
                return _Listing(sizes, {}, {})
            sizes, unlisted, stores = data_files(folder, sizes)
        except FileNotFoundError as error:
            raise SourceError(
                f"The source {settings.source} does not exist. Check --source."
            ) from error
        except OSError as error:
            raise SourceError(
                f"The source {settings.source} cannot be listed: {str(error).rstrip('.')}. "
                "Check --source and the access to it."
            ) from error
        if "" in stores:
            raise SourceError(
                f"The source {settings.source} is a store. Point --source at the data."
            )
        found = captioned_folders(pictures, (t for t in texts if not t.startswith(stores)))
        captions = {own: CaptionLines(folder, own, found[own], self._memo) for own in found}
        return _Listing(sizes, unlisted, captions)

    def _paths(self) -> list[str]:
        return sorted(own for some in self._listing() for own in some)

    @once
    def _doubtful(self) -> dict[str, str]:
        return identity.doubtful_split_names(self._paths())

    def _included(self) -> list[str]:
        paths, globs = self._paths(), self.settings.include
        configs = dict.fromkeys(map(identity.config_of, paths))
        for glob in globs if paths else ():
            if not any(identity.matches(config, [glob]) for config in configs):
                raise SourceError(
                    f"{glob!r} in the setting include picks no config. "
                    f"The source has {', '.join(map(repr, configs))}."
                )
        return [own for own in paths if identity.matches(identity.config_of(own), globs or ["*"])]

    def _strays(self, included: list[str]) -> dict[str, str]:
        """Each file to skip, and why, worded to follow its name."""
        sizes, unlisted, captions = self._listing()
        paths = [own for own in included if own in sizes]
        sure = set(filter(containers.is_always_a_shard, paths))
        if misnamed := sorted(printable(own) for own in sure if printable(own) != own):
            raise SourceError(f"The name {misnamed[0]} is not UTF-8. Rename the file.")
        doubtful = [own for own in paths if own not in sure]
        if doubtful and not self.settings.layout and any(map(self._skips_neighbours, sorted(sure))):
            strays = dict.fromkeys(doubtful, _NEIGHBOUR)
        else:
            strays = {own: why for own in doubtful if (why := self._why_stray(own))}
        # Beside rows, such texts are more often the labels or the OCR of the rows' pictures.
        rows = (own for own in paths if own not in strays)
        has_rows = bool(captions) and any(
            self.settings.layout or self._has_replies(own) is not False for own in rows
        )
        for own in captions.keys() & included:
            if why := _BESIDE_ROWS if has_rows else self._why_stray(own):
                strays[own] = why
        return strays | {own: unlisted[own] for own in unlisted.keys() & included}

    def _skips_neighbours(self, own: str) -> bool:
        with suppress(ShardError):  # The plan reports such a shard.
            return bool((layout := self.file(own).layout()) and layout.skips_neighbours)
        return False

    def _why_stray(self, own: str) -> str | None:
        if printable(own) != own:
            return "has a name that is not UTF-8. Rename it."
        if containers.container_of(own) is None:
            return "is not in a format that is read. Unpack or convert it."
        try:
            head = (file := self.file(own)).head()
        except ShardError:
            return None  # It cannot be reached, which must fail the build and not shrink the cache.
        if head.columns is None:
            return None if head.damaged else head.fault or "has no rows."
        if self._misses_replies(own):
            return _NO_REPLIES
        return None if file.layouts.fitting(head.columns) else file.layouts.misfit(head.columns)
