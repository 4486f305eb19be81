"""The picture files that a shard names by path."""

import posixpath
import re
from collections.abc import Collection
from functools import partial
from typing import TypeGuard

from mm_assets.errors import CHANGED, ShardError
from mm_assets.io.digests import Memo, digest_bytes, digest_json
from mm_assets.io.folder import FileState, Folder
from mm_assets.sources.rows import ImageCell, Unusable
from mm_assets.threads import core_count, map_ahead

_LONGEST_PATH = 1024
_LARGEST_FILE = 2**30
_REMOTE_READERS = 16


def _locate(base: str, typed: str) -> str | Unusable:
    """The path in the source of a picture that a shard in the folder `base` names."""
    path = typed.strip().replace("\\", "/")
    if not path:
        return Unusable("missing_image", "the path is empty")
    if "://" in path or re.match(r"/|[A-Za-z]:/|[A-Za-z][A-Za-z0-9+.-]+:/|data:", path):
        return _unsafe(typed, "is a URL or an absolute path")
    if len(path) > _LONGEST_PATH or re.search(r"[\x00-\x1f\ud800-\udfff]", path):
        return _unsafe(typed, "is no file name")
    path = posixpath.normpath(path)
    if path.partition("/")[0] == "..":
        return _unsafe(typed, "leaves the shard's folder")
    return posixpath.join(base, path)


def may_open(cell: object) -> TypeGuard[str]:
    """Only such paths go into an outline, which is stored: any other may be a signed URL."""
    return isinstance(cell, str) and isinstance(_locate("", cell), str)


def _unsafe(typed: str, cause: str) -> Unusable:
    # A signed URL must not carry its secret into the store.
    shown = re.sub(r"(?<=://)[^/]*@|\?.*", "", typed, flags=re.DOTALL)[:200]
    return Unusable(
        "unsafe_image_path", f"{shown!r} {cause}; give a path inside the shard's folder"
    )


def pictures_changed_at(folder: Folder, shard: str, memo: Memo) -> float:
    """The latest change among the picture files that the shard had when it was last looked at."""
    paths = memo.get(_memo_key(folder, shard))
    entries = folder.pictures(posixpath.dirname(shard), paths).values() if paths else []
    return max((entry.changed_at for entry in entries if entry), default=0.0)


def _memo_key(folder: Folder, shard: str) -> list[str]:
    return ["pictures", folder.location, shard]


class PictureFiles:
    """A shard's picture files as they are now. Only a file with a new stamp is hashed."""

    def __init__(self, folder: Folder, shard: str, typed: Collection[str], memo: Memo) -> None:
        self._folder = folder
        self._shard = shard
        self._base = posixpath.dirname(shard)
        located = (_locate(self._base, path) for path in typed)
        self._paths = {path for path in located if isinstance(path, str)}
        self._entries = self._look()
        self._digests = self._hash(memo) if self._paths else {}
        # A file that is absent, too large or behind a link counts too: each has its own reject.
        states = {path: self._digests.get(path, bool(e)) for path, e in self._entries.items()}
        self.sha256 = digest_json(states) if self._paths else None

    def cell(self, typed: str) -> ImageCell:
        path = _locate(self._base, typed)
        if isinstance(path, Unusable):
            return path
        if path not in self._paths:
            raise ShardError(
                f"{self._shard} mixes embedded images with paths in a way that its footer does "
                "not show. Copy the source to a local folder, or embed every image."
            )
        if path not in self._entries:
            return _unsafe(typed, "leads through a link out of the shard's folder")
        entry = self._entries[path]
        if entry is None or not entry.size:
            return Unusable("missing_image", f"the file {path!r} is absent or empty")
        if entry.size > _LARGEST_FILE:
            return Unusable("image_too_large", f"the file {path!r} has {entry.size:,} bytes")
        return partial(self._verified, path, entry)

    def check_unchanged(self) -> None:
        now = self._look()
        for path in sorted(self._paths):
            if now.get(path) != self._entries.get(path):
                raise self._changed(path)

    def _look(self) -> dict[str, FileState | None]:
        return self._folder.pictures(self._base, self._paths) if self._paths else {}

    def _hash(self, memo: Memo) -> dict[str, str]:
        key = _memo_key(self._folder, self._shard)
        known = memo.get(key) or {}
        files = {p: e for p, e in self._entries.items() if e and e.size <= _LARGEST_FILE}
        table = {p: known[p] for p, e in files.items() if p in known and known[p][0] == e.stamp}
        if new := [path for path in files if path not in table]:

            def stamped_digest(path: str) -> list[str]:
                entry = files[path]
                return [entry.stamp, entry.sha256 or digest_bytes(self._read(path, entry))]

            threads = _REMOTE_READERS if self._folder.is_remote else core_count()
            table.update(
                zip(new, map_ahead(stamped_digest, new, threads, 4 * threads), strict=True)
            )
            self.check_unchanged()
            memo.put(key, table)
        return {path: digest for path, (_, digest) in table.items()}

    def _read(self, path: str, entry: FileState) -> bytes:
        try:
            return self._folder.read(path, 0, entry.size) if entry.size else b""
        except OSError as error:
            raise ShardError(
                f"{path}, a picture of {self._shard}, cannot be read: {error}. "
                "Restore the file or the access to it, and build again."
            ) from error

    def _verified(self, path: str, entry: FileState) -> bytes:
        data = self._read(path, entry)
        if digest_bytes(data) != self._digests[path]:
            raise self._changed(path)
        return data

    def _changed(self, path: str) -> ShardError:
        return ShardError(f"{path}, a picture of {self._shard}, {CHANGED}.")
