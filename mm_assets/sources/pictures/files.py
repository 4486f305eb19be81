"""The pictures and clips that a partition's rows name by path."""

import io
import tempfile
from collections.abc import Collection, Iterable, Mapping
from typing import BinaryIO

from mm_assets.conversation import Stretch
from mm_assets.errors import RowRejected, ShardChanged, ShardError
from mm_assets.io.digests import Memo, digest_json
from mm_assets.io.folder import Folder
from mm_assets.io.remote import RemoteFolder
from mm_assets.sources.clips.files import ClipFile, FrameList, digest_of, in_blocks
from mm_assets.sources.clips.limits import MOST_BYTES, require_within
from mm_assets.sources.pictures.roots import PictureFile, PictureRoot
from mm_assets.sources.pictures.values import is_picture_name
from mm_assets.threads import core_count, map_ahead

LARGEST_PICTURE = 2**30
_MOST_IN_MEMORY = 2**26
_REMOTE_READERS = 16


class PictureFiles:
    """As they are now. Only a file with a new stamp is hashed."""

    def __init__(self, root: PictureRoot, key: str, typed: Collection[str], memo: Memo) -> None:
        """`key` is the partition's."""
        self._root, self._key = root, key
        self._found = root.look(typed)
        named = (file for file in self._found.values() if isinstance(file, PictureFile))
        files = [one for file in named for one in file.frames or [file]]
        self._digests: dict[PictureFile, str] = {}
        for folder in {file.folder for file in files}:
            self._hash(folder, [file for file in files if file.folder is folder], memo)
        # A file that is absent or too large counts too: each has its own reject.
        states = {f.path: self._digests.get(f, bool(f.state)) for f in files}
        self.sha256 = digest_json(states) if files else None

    def open(self, typed: str, as_clip: bool = False) -> BinaryIO:
        """Any thread may call this. Raises `RowRejected`."""
        file = self._found.get(typed) or self._root.look([typed])[typed]
        if typed not in self._found and isinstance(file, PictureFile):
            raise ShardError(
                f"{self._key} mixes embedded images with paths in a way that its footer does not "
                "show. Embed every image, or give every one as a path."
            )
        if as_clip:
            return open_clip(file, self._key, self._digests)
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
            return [file.state.stamp, _stretch(file, self._key, {}, False).sha256()]

        present = {f.path: (f, f.state) for f in files if f.state and f.state.size <= _limit(f)}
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


def open_clip(
    file: PictureFile | RowRejected, key: str, digests: Mapping[PictureFile, str]
) -> BinaryIO:
    """It is not copied, so each read checks that the file is still the one that was hashed."""
    if isinstance(file, RowRejected):
        raise RowRejected(file.reason, file.detail)
    if file.frames:
        return FrameList([open_clip(frame, key, digests) for frame in file.frames])
    if file.state is None or not file.state.size:
        raise RowRejected("missing_video", f"{file.path!r} is absent or empty")
    require_within(file.state.size, _limit(file), "bytes")
    return ClipFile(_stretch(file, key, digests, True))


def open_picture(file: PictureFile | RowRejected, key: str) -> BinaryIO:
    if isinstance(file, RowRejected):
        raise RowRejected(file.reason, file.detail)
    if file.state is None or not file.state.size:
        raise RowRejected("missing_image", f"the file {file.path!r} is absent or empty")
    if file.state.size > LARGEST_PICTURE:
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


def _limit(file: PictureFile) -> int:
    return LARGEST_PICTURE if is_picture_name(file.path) else MOST_BYTES


def _stretch(
    file: PictureFile, key: str, digests: Mapping[PictureFile, str], checking: bool
) -> Stretch:
    state = file.state
    assert state

    def fetch(start: int, end: int) -> bytes:
        try:
            data = _read(file, start, end)
            now = file.folder.entry(file.path) if checking else state
        except OSError as error:
            raise _unreadable(file, key, error) from error
        if data is None or now is None or now.stamp != state.stamp or len(data) != end - start:
            raise ShardChanged(f"{file.path}, a file of {key},")
        return data

    # The frames of a list are all open at once, and each is read whole.
    is_cached = file.folder.is_remote and not (checking and is_picture_name(file.path))
    read = in_blocks(fetch, 0, state.size) if is_cached else fetch
    return Stretch(read, 0, state.size, digests.get(file) or state.sha256)


def _unreadable(file: PictureFile, key: str, error: OSError) -> ShardError:
    return ShardError(
        f"{file.path}, a picture of {key}, cannot be read: {error}. "
        "Restore the file or the access to it, and try again."
    )


def _copy(file: PictureFile, key: str) -> BinaryIO:
    """A copy, so that the bytes that were hashed are those that are decoded."""
    size = file.state.size if file.state else 0
    copy: BinaryIO = io.BytesIO() if size <= _MOST_IN_MEMORY else tempfile.TemporaryFile()  # noqa: SIM115
    try:
        for start in range(0, size, _MOST_IN_MEMORY):
            if (data := _read(file, start, min(start + _MOST_IN_MEMORY, size))) is None:
                raise ShardChanged(f"{file.path}, a picture of {key},")
            copy.write(data)
    except OSError as error:
        raise _unreadable(file, key, error) from error
    copy.seek(0)
    return copy


def _read(file: PictureFile, start: int, end: int) -> bytes | None:
    """A bucket's listing may be hours old, and new bytes must not be remembered by an old stamp."""
    if isinstance(file.folder, RemoteFolder) and file.state:
        return file.folder.read_version(file.path, file.state.stamp, start, end)
    return file.folder.read(file.path, start, end)
