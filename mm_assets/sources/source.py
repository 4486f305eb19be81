"""A source and its overlay, wherever they lie: the shards, their digests and their rows."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from mm_assets.errors import SettingsError, ShardError, SourceError
from mm_assets.io.digests import Memo
from mm_assets.io.hub import HubFolder
from mm_assets.io.local import LocalFolder
from mm_assets.io.locations import open_folder
from mm_assets.settings import Settings
from mm_assets.sources import overlay as overlays
from mm_assets.sources.columns import TEXT_COLUMNS, Columns, printable
from mm_assets.sources.identity import config_of
from mm_assets.sources.pictures.files import pictures_changed_at
from mm_assets.sources.records import OverlayFacts, Shard, ShardFacts
from mm_assets.sources.rows import Row
from mm_assets.sources.shard_file import ShardFile

SHARD_SUFFIXES = (".parquet", ".jsonl", ".ndjson")


class Source:
    """Making one touches neither disk nor network. Several threads may share one."""

    def __init__(self, settings: Settings, memo: Memo) -> None:
        if settings.source is None:
            raise SettingsError(
                "No source is set. Pass --source, or set source in mm-assets.toml or the launchpad."
            )
        self._settings = settings
        self._memo = memo
        self._columns = Columns(settings.columns)
        self._folder = open_folder(settings.source, memo)
        self._overlay = open_folder(settings.overlay, memo) if settings.overlay else None
        self.skipped: list[str] = []
        """The data files that the latest call of `shards` passed over for their format."""

    def shards(self) -> list[Shard]:
        """In sorted order, with `include` applied and `max_source_shards` not."""
        sizes, globs = self._data_sizes(), self._settings.include
        paths = sorted(sizes)
        configs = dict.fromkeys(config_of(path) for path in paths if _is_read(path))
        for glob in globs:
            if not any(overlays.matches(config, [glob]) for config in configs):
                raise SourceError(
                    f"{glob!r} in the setting include picks no config. "
                    f"The source has {', '.join(map(repr, configs))}."
                )
        paths = [path for path in paths if not globs or overlays.matches(config_of(path), globs)]
        self.skipped = [printable(path) for path in paths if not _is_read(path)]
        return [Shard(path=p, config=config_of(p), size=sizes[p]) for p in paths if _is_read(p)]

    def pinned(self) -> dict[str, str]:
        """Each setting that names a Hub dataset, as the URL of the commit that is being read."""
        folders = {"source": self._folder, "overlay": self._overlay}
        return {name: f.pinned() for name, f in folders.items() if isinstance(f, HubFolder)}

    def inspect(self, path: str) -> ShardFacts:
        file = self._shard_file(path)
        return ShardFacts(
            path=path,
            config=config_of(path),
            sha256=file.sha256,
            size=file.size,
            rows=file.outline.rows,
            columns=file.outline.columns,
            pictures_sha256=file.pictures_sha256,
        )

    def overlay_for(self, facts: ShardFacts) -> OverlayFacts | None:
        """None for a shard that needs no overlay."""
        if not overlays.matches(facts.config, self._settings.overlay_configs):
            return None
        own = self._keys(facts.columns)
        if not (lacking := overlays.lacking(own, self._settings)):
            return None
        path = self._overlay_path(facts.path)
        file = self._overlay_file(path, facts)
        overlays.require_same_length(facts.path, facts.rows, file)
        taken = overlays.taken_columns(own, self._keys(file.outline.columns), self._settings)
        if not taken:
            raise ShardError(
                f"{file.name} adds no column to {facts.path}, which lacks {lacking[0]}. "
                "Check the settings overlay and overlay_columns."
            )
        return OverlayFacts(
            path=path, sha256=file.sha256, columns=taken, pictures_sha256=file.pictures_sha256
        )

    def verify_overlay(self, facts: ShardFacts, overlay: OverlayFacts) -> None:
        """Raises `ShardError` unless the two files agree in all three texts on every row."""
        overlays.require_same_text(self._same_shard(facts), self._same_overlay(facts, overlay))

    def rows(
        self, facts: ShardFacts, overlay: OverlayFacts | None, only: Collection[int] | None = None
    ) -> Iterator[Row]:
        """Rows in order, all from the very bytes that `facts` and `overlay` describe."""
        numbers = None if only is None else sorted(set(only))
        shard = self._same_shard(facts)
        if overlay is None:
            yield from shard.rows(None, numbers)
        else:
            extra = self._same_overlay(facts, overlay)
            pairs = zip(
                shard.rows(None, numbers), extra.rows(overlay.columns, numbers), strict=True
            )
            for row, more in pairs:
                yield replace(row, images={**row.images, **more.images})
            extra.check_unchanged()
        shard.check_unchanged()

    def text_rows(self, facts: ShardFacts, only: Collection[int]) -> Iterator[Row]:
        """As `rows`, but without the image columns, which hold nearly all of a shard's bytes."""
        return self._same_shard(facts).rows(TEXT_COLUMNS, sorted(set(only)))

    def changed_at(self, path: str) -> float:
        """When the shard, its overlay file or a picture last changed or went: epoch seconds."""
        try:
            entry = self._folder.entry(path)
            if entry is None:
                folder = self._folder
                return folder.emptied_at(path) if isinstance(folder, LocalFolder) else 0.0
            times = [entry.changed_at, pictures_changed_at(self._folder, path, self._memo)]
            if self._overlay and overlays.matches(config_of(path), self._settings.overlay_configs):
                extra = self._overlay.entry(self._overlay_path(path))
                times.append(extra.changed_at if extra else 0.0)
        except OSError as error:
            raise ShardError(f"{path} or its overlay is out of reach: {error}") from error
        return max(times)

    def _data_sizes(self) -> dict[str, int]:
        source = self._settings.source
        others = [place for place in (self._settings.overlay, self._settings.store) if place]
        try:
            sizes = self._folder.sizes(is_data, others)
        except FileNotFoundError as error:
            raise SourceError(f"The source {source} does not exist. Check --source.") from error
        except OSError as error:
            raise SourceError(
                f"The source {source} cannot be listed: {str(error).rstrip('.')}. "
                "Check --source and the access to it."
            ) from error
        if not any(map(_is_read, sizes)):
            raise SourceError(
                f"The source {source} holds no shard. Point --source at a .parquet or .jsonl "
                "file, or at a folder that has some outside hidden folders."
            )
        for path in filter(_is_read, sizes):
            if printable(path) != path:
                raise SourceError(f"The name {printable(path)} is not UTF-8. Rename the file.")
        return sizes

    def _keys(self, names: Collection[str]) -> set[str]:
        # One at a time, since lines of JSON may spell one column in several ways.
        return {key for name in names for key in self._columns.match([name])}

    def _overlay_path(self, path: str) -> str:
        try:
            named = self._overlay.only_file if self._overlay else None
        except OSError as error:
            raise ShardError(f"The overlay of {path} is out of reach: {error}") from error
        return named or overlays.overlay_path(path, config_of(path), self._settings)

    def _shard_file(self, path: str) -> ShardFile:
        return ShardFile(self._folder, path, path, self._columns, self._memo)

    def _overlay_file(self, path: str, facts: ShardFacts) -> ShardFile:
        if self._overlay is None:
            raise ShardError(
                f"{facts.path} lacks image columns that it must take from an overlay, and none is "
                f"set. Pass --overlay with the folder that holds {path} (for Zebra-CoT, "
                "hf://datasets/multimodal-reasoning-lab/Graph-Algorithms), or take the config out "
                "of the setting overlay_configs."
            )
        name = f"The overlay file {path}"
        return ShardFile(self._overlay, path, name, self._columns, self._memo)

    def _same_shard(self, facts: ShardFacts) -> ShardFile:
        file = self._shard_file(facts.path)
        file.require(facts.sha256, facts.pictures_sha256)
        return file

    def _same_overlay(self, facts: ShardFacts, overlay: OverlayFacts) -> ShardFile:
        file = self._overlay_file(overlay.path, facts)
        file.require(overlay.sha256, overlay.pictures_sha256)
        overlays.require_same_length(facts.path, facts.rows, file)
        return file


def _is_read(path: str) -> bool:
    return path.lower().endswith(SHARD_SUFFIXES)


def is_data(path: str) -> bool:
    return path.lower().endswith((*SHARD_SUFFIXES, ".json", ".csv", ".gz"))
