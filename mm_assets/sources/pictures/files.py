"""The picture files that a partition's rows name by path."""

import hashlib
import io
import tempfile
from collections.abc import Collection, Iterable
from typing import BinaryIO

from mm_assets.errors import RowRejected, ShardChanged, ShardError
from mm_assets.io.digests import Memo, digest_json
from mm_assets.io.folder import Folder
from mm_assets.sources.pictures.roots import PictureFile, PictureRoot
from mm_assets.threads import core_count, map_ahead

_LARGEST_FILE = 2**30
_MOST_IN_MEMORY = 2**26
_REMOTE_READERS = 16


class PictureFiles:
    """As they are now. Only a file with a new stamp is hashed."""

    def __init__(self, root: PictureRoot, key: str, typed: Collection[str], memo: Memo) -> None:
        """`key` is the partition's."""
        self._root, self._key = root, key
        self._found = root.look(typed)
        files = [file for file in self._found.values() if isinstance(file, PictureFile)]
        self._digests: dict[PictureFile, str] = {}
        for folder in {file.folder for file in files}:
            self._hash(folder, [file for file in files if file.folder is folder], memo)
        # A file that is absent or too large counts too: each has its own reject.
        states = {f.path: self._digests.get(f, bool(f.state)) for f in files}
        self.sha256 = digest_json(states) if files else None

    def open(self, typed: str) -> BinaryIO:
        """Any thread may call this. Raises `RowRejected`."""
        file = self._found.get(typed) or self._root.look([typed])[typed]
        if typed not in self._found and isinstance(file, PictureFile):
            raise ShardError(
                f"{self._key} mixes embedded images with paths in a way that its footer does not "
                "show. Embed every image, or give every one as a path."
            )
        copy = open_picture(file, self._key)
        assert isinstance(file, PictureFile)
        if digest_of(copy) != self._digests[file]:
            raise self._changed(file)
        return copy

    def check_unchanged(self) -> None:
        for typed, now in self._root.look(self._found).items():
            if isinstance(file := self._found[typed], PictureFile) and now != file:
                raise self._changed(file)

    def _hash(self, folder: Folder, files: Iterable[PictureFile], memo: Memo) -> None:
        def stamped_digest(file: PictureFile) -> list[str]:
            assert file.state
            return [file.state.stamp, file.state.sha256 or digest_of(_copy(file, self._key))]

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


def digest_of(file: BinaryIO) -> str:
    """Its SHA-256. It is left at its start."""
    digest = hashlib.sha256()
    while piece := file.read(1 << 20):
        digest.update(piece)
    file.seek(0)
    return digest.hexdigest()


def open_picture(file: PictureFile | RowRejected, key: str) -> BinaryIO:
    if isinstance(file, RowRejected):
        raise RowRejected(file.reason, file.detail)
    if file.state is None or not file.state.size:
        raise RowRejected("missing_image", f"the file {file.path!r} is absent or empty")
    if file.state.size > _LARGEST_FILE:
        raise RowRejected(
            "image_too_large", f"the file {file.path!r} has {file.state.size:,} bytes"
        )
    return _copy(file, key)


def pictures_changed_at(folder: Folder, key: str, memo: Memo) -> float:
    """The latest change among the picture files that a partition had when last looked at."""
    paths = memo.get(_memo_key(folder, key)) or ()
    listed = paths and folder.is_remote
    states = folder.pictures("", paths).values() if listed else map(folder.entry, paths)
    return max((state.changed_at for state in states if state), default=0.0)


def _memo_key(folder: Folder, key: str) -> list[str]:
    return ["pictures", folder.location, key]


def _copy(file: PictureFile, key: str) -> BinaryIO:
    """A copy, so that the bytes that were hashed are those that are decoded."""
    size = file.state.size if file.state else 0
    copy: BinaryIO = io.BytesIO() if size <= _MOST_IN_MEMORY else tempfile.TemporaryFile()  # noqa: SIM115
    try:
        for start in range(0, size, _MOST_IN_MEMORY):
            copy.write(file.folder.read(file.path, start, min(start + _MOST_IN_MEMORY, size)))
    except OSError as error:
        raise ShardError(
            f"{file.path}, a picture of {key}, cannot be read: {error}. "
            "Restore the file or the access to it, and try again."
        ) from error
    copy.seek(0)
    return copy
