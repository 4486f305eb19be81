"""The shards that a store keeps for `build`, as the folder of a source."""

from collections.abc import Callable, Collection, Iterable

from mm_assets.errors import SourceError
from mm_assets.io.folder import FileState, Folder
from mm_assets.io.local import LocalFolder
from mm_assets.settings import is_url
from mm_assets.sources.containers.base import Container, Unreadable
from mm_assets.sources.pictures.roots import IMAGE_ROOT, Home, PictureRoot
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.source import SHARDS, ShardList, read_list, shard_files
from mm_assets.store.store import Store
from mm_assets.threads import once

GIVE_AGAIN = "Give the same data to mm_assets.build again."


class StoredFolder:
    only_file = None

    def __init__(self, location: str, store: str) -> None:
        self.location, self.is_remote, self._place = location, is_url(store), store
        self._intact: set[FileRef] = set()

    @once
    def order(self) -> dict[str, int]:
        """Names come from content, so they do not sort as the rows were given."""
        return {name: number for number, (name, _) in enumerate(self._list().shards)}

    def sizes(self, wanted: Callable[[str], bool], leaving_out: Collection[str]) -> dict[str, int]:
        files = self._files()
        return {name: files[name].size if name in files else 0 for name in self.order()}

    def entry(self, path: str) -> FileState | None:
        if path not in self.order():
            return None
        file = self._files().get(path)
        if file is None or not (file in self._intact or self._store().files.holds(file)):
            fault = "damaged in" if file else "missing from"
            raise Unreadable(f"is {fault} the store {self._place}. {GIVE_AGAIN}")
        self._intact.add(file)
        rows = self._list().shards[self.order()[path]][1]
        return FileState(file.size, file.sha256, 0.0, file.sha256, rows)

    def pictures(self, base: str, paths: Iterable[str]) -> dict[str, FileState | None]:
        return dict.fromkeys(paths)

    def children(self, path: str) -> list[str]:
        return []

    def read(self, path: str, start: int, end: int) -> bytes:
        return self._store().files.read(self._files()[path].name, start, end - start)

    @staticmethod
    def container() -> type[Container]:
        from mm_assets.sources.memory.shards import StoredShard  # It loads Arrow's parser.

        return StoredShard

    def homes(self) -> list[Home]:
        """Without `image_root`, a path leads where it would have led in the caller's program."""
        return [Home(LocalFolder(self._list().folder)), Home(LocalFolder("/"))]

    def root(
        self, image_root: Folder | None, typed: Collection[str], required: bool
    ) -> PictureRoot:
        homes = [Home(image_root)] if image_root else self.homes()
        root = PictureRoot(homes, homes[0].top, homes[0].top, IMAGE_ROOT if image_root else ".")
        if required and typed and not root.count_found(typed):
            raise Unreadable(
                f"names files, such as {min(typed)[:200]!r}, and none is found from "
                f"{homes[0].folder.location}. Set image_root to the folder that its paths count "
                "from."
            )
        return root

    @once
    def _store(self) -> Store:
        return Store(self._place)

    @once
    def _list(self) -> ShardList:
        try:
            return read_list(self._store(), self.location)
        except Damaged as error:
            raise SourceError(
                f"The store {self._place} lacks the rows that it was given from Python: "
                f"{error.name} {error.fault}. {GIVE_AGAIN}"
            ) from None

    @once
    def _files(self) -> dict[str, FileRef]:
        files = shard_files(self._store().files.list(SHARDS))
        return {name: files[rows][-1] for name, rows in self._list().shards if rows in files}
