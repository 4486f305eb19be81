"""The picture files that a partition's rows name by path."""

from collections.abc import Collection, Iterable

from mm_assets.errors import RowRejected, ShardChanged, ShardError
from mm_assets.io.digests import Memo, digest_bytes, digest_json
from mm_assets.io.folder import Folder
from mm_assets.sources.pictures.roots import PictureFile, PictureRoot, outside
from mm_assets.threads import core_count, map_ahead

_LARGEST_FILE = 2**30
_REMOTE_READERS = 16


class PictureFiles:
    """As they are now. Only a file with a new stamp is hashed."""

    def __init__(self, root: PictureRoot, key: str, typed: Collection[str], memo: Memo) -> None:
        """`key` is the partition's."""
        self._root, self._key = root, key
        self._found = root.look(typed)
        files = [file for file in self._found.values() if isinstance(file, PictureFile)]
        self._digests: dict[PictureFile, str] = {}
        for folder in {home.folder for home in root.homes}:
            self._hash(folder, [file for file in files if file.home.folder is folder], memo)
        # A file that is absent, too large or behind a link counts too: each has its own reject.
        states = {f.path: self._digests.get(f, bool(f.state)) for f in files if not f.behind_link}
        self.sha256 = digest_json(states) if files else None

    def read(self, typed: str) -> bytes:
        """Any thread may call this. Raises `RowRejected`."""
        file = self._found.get(typed) or self._root.look([typed])[typed]
        if typed not in self._found and isinstance(file, PictureFile):
            raise ShardError(
                f"{self._key} mixes embedded images with paths in a way that its footer does not "
                "show. Embed every image, or give every one as a path."
            )
        data = read_picture(typed, file, self._key)
        assert isinstance(file, PictureFile)
        if digest_bytes(data) != self._digests[file]:
            raise self._changed(file)
        return data

    def check_unchanged(self) -> None:
        for typed, now in self._root.look(self._found).items():
            if isinstance(now, PictureFile) and now != self._found[typed]:
                raise self._changed(now)

    def _hash(self, folder: Folder, files: Iterable[PictureFile], memo: Memo) -> None:
        def stamped_digest(file: PictureFile) -> list[str]:
            assert file.state
            return [file.state.stamp, file.state.sha256 or digest_bytes(_read(file, self._key))]

        present = {f.path: (f, f.state) for f in files if f.state and f.state.size <= _LARGEST_FILE}
        known = (memo.get(_memo_key(folder, self._key)) or {}) if present else {}
        table = {p: known[p] for p, (_, s) in present.items() if known.get(p, [0])[0] == s.stamp}
        if new := [file for path, (file, _) in present.items() if path not in table]:
            threads = _REMOTE_READERS if folder.is_remote else core_count()
            digests = map_ahead(stamped_digest, new, threads, 4 * threads)
            table.update(zip((file.path for file in new), digests, strict=True))
            self.check_unchanged()
            memo.put(_memo_key(folder, self._key), table)
        self._digests.update((file, table[path][1]) for path, (file, _) in present.items())

    def _changed(self, file: PictureFile) -> ShardChanged:
        return ShardChanged(f"{file.path}, a picture of {self._key},")


def read_picture(typed: str, file: PictureFile | RowRejected, key: str) -> bytes:
    if isinstance(file, RowRejected):
        raise RowRejected(file.reason, file.detail)
    if file.behind_link:
        raise outside(typed, "leads through a link")
    if file.state is None or not file.state.size:
        raise RowRejected("missing_image", f"the file {file.path!r} is absent or empty")
    if file.state.size > _LARGEST_FILE:
        raise RowRejected(
            "image_too_large", f"the file {file.path!r} has {file.state.size:,} bytes"
        )
    return _read(file, key)


def pictures_changed_at(folder: Folder, key: str, memo: Memo) -> float:
    """The latest change among the picture files that a partition had when last looked at."""
    paths = memo.get(_memo_key(folder, key)) or ()
    listed = paths and folder.is_remote
    states = folder.pictures("", paths).values() if listed else map(folder.entry, paths)
    return max((state.changed_at for state in states if state), default=0.0)


def _memo_key(folder: Folder, key: str) -> list[str]:
    return ["pictures", folder.location, key]


def _read(file: PictureFile, key: str) -> bytes:
    try:
        size = file.state.size if file.state else 0
        return file.home.folder.read(file.path, 0, size) if size else b""
    except OSError as error:
        raise ShardError(
            f"{file.path}, a picture of {key}, cannot be read: {error}. "
            "Restore the file or the access to it, and try again."
        ) from error
