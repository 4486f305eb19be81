"""Where a shard's picture paths count from, and where they may lead."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from mm_assets.errors import RowRejected
from mm_assets.io.folder import FileState, Folder
from mm_assets.io.local import LocalFolder
from mm_assets.sources.containers import is_archive, is_data
from mm_assets.sources.containers.base import Unreadable
from mm_assets.sources.pictures.values import is_clip_name, is_picture_name
from mm_assets.wording import printable, some

IMAGE_ROOT = "image_root"
_LONGEST_PATH = 1024
_FOLDERS_SEARCHED = 2000
_NEIGHBOURS_FOLDERS = 8
_LEVELS_ABOVE = 4
_OUTSIDE = "out of the source and image_root"


@dataclass(frozen=True)
class Home:
    """Where a picture may lie: under `base` in `folder`."""

    folder: Folder
    base: str = ""

    @property
    def top(self) -> str:
        """The folder as an absolute path. A URL becomes one that only it can lead into."""
        location, remote = self.folder.location, self.folder.is_remote
        named_a_file = remote and self.folder.only_file
        location = posixpath.dirname(location) if named_a_file else location
        return posixpath.normpath(f"/{location}" if remote else location)


@dataclass(frozen=True)
class PictureFile:
    folder: Folder
    path: str
    state: FileState | None
    """None if there is no such file."""
    frames: tuple["PictureFile", ...] = ()
    """The pictures in it, in natural order, if it is a folder."""


def may_open(content: object) -> bool:
    """Only such paths are remembered: any other may be a signed URL."""
    return isinstance(content, str) and isinstance(_cleaned(content), str)


def spellings(path: str) -> list[str]:
    """The path, then what differs from it only in Unicode normalisation, as macOS's names do."""
    if path.isascii():
        return [path]
    folders, names = (
        dict.fromkeys(
            [part, unicodedata.normalize("NFC", part), unicodedata.normalize("NFD", part)]
        )
        for part in posixpath.split(path)
    )
    return [posixpath.join(folder, name) for folder in folders for name in names]


class PictureRoot:
    def __init__(self, homes: Sequence[Home], start: str, beside: str, name: str) -> None:
        """A path counts from `start`. One that climbs, and is not found, is tried from `beside`."""
        self._homes, self.name = homes, name
        self._start, self._beside = start, beside
        self._tops = [(home, posixpath.join(home.top, "")) for home in homes]

    def look(self, typed: Collection[str]) -> dict[str, PictureFile | RowRejected]:
        """Opens no file."""
        places = {path: self._places(path) for path in typed}
        listed = [place for tried in places.values() if isinstance(tried, list) for place in tried]
        states = {
            (home, path): state
            for home in self._homes
            for path, state in _states(home, {path for its, path in listed if its is home}).items()
        }

        def best(path: str, tried: list[tuple[Home, str]]) -> PictureFile | RowRejected:
            first = tried[0][1]
            place = min(tried, key=lambda p: (not states.get(p), p[1] != first, p not in states))
            if place not in states:
                return _unsafe(path, f"leads through a link {_OUTSIDE}")
            if not (states[place] or is_picture_name(path) or is_clip_name(path)):
                folders = (_as_folder(path, *one) for one in tried if one in states)
                if found := next(filter(None, folders), None):
                    return found
            return PictureFile(place[0].folder, place[1], states[place])

        return {p: best(p, at) if isinstance(at, list) else at for p, at in places.items()}

    def count_found(self, typed: Collection[str]) -> int:
        files = (file for file in self.look(typed).values() if isinstance(file, PictureFile))
        return sum(bool(file.state or file.frames) for file in files)

    def _places(self, typed: str) -> list[tuple[Home, str]] | RowRejected:
        path = _cleaned(typed)
        if not isinstance(path, str):
            return path
        starts = [self._start, *([self._beside] if path.startswith("../") else [])]
        ends = [posixpath.normpath(posixpath.join(s, p)) for p in spellings(path) for s in starts]
        places = [
            (home, end.removeprefix(top))
            for end in ends
            for home, top in self._tops
            if end.startswith(top)
        ]
        return places or _unsafe(typed, f"leads {_OUTSIDE}")


def homes_of(source: Folder, shard: str) -> list[Home]:
    """The source, and each linked folder that holds the shard, by its link and by its real path."""
    homes = [Home(source)]
    for folder in () if source.is_remote else Path(shard).parents[:-1]:
        if (link := Path(source.location, folder)).is_symlink():
            homes += [Home(source, str(folder)), Home(LocalFolder(str(link.resolve())))]
    return homes


def find_root(
    source: Folder, shard: str, image_root: Folder | None, typed: Collection[str], required: bool
) -> PictureRoot:
    """Of the folders from the shard's up to the source's, the nearest that has most of `typed`."""
    root = _best_root(source, shard, image_root, typed)
    if required and typed and not root.count_found(typed):
        where = image_root.location if image_root else "its folder or one above it in the source"
        found = None if source.is_remote else _suggested_root(source, shard, typed)
        way_out = found and f"They lie under {found}. If every shard's do, set {IMAGE_ROOT}={found}"
        packed = printable(some(sorted(filter(is_archive, source.sizes(is_archive, ())))))
        unread = packed and f"No picture is read from {packed}: unpack any that lie there. "
        raise Unreadable(
            f"names {'clips' if is_clip_name(min(typed)) else 'pictures'}, such as "
            f"{min(typed)[:200]!r}, and none is found from {where}. "
            f"{unread}{way_out or f'Set {IMAGE_ROOT} to the folder that its paths count from'}."
        )
    return root


def _best_root(
    source: Folder, shard: str, image_root: Folder | None, typed: Collection[str]
) -> PictureRoot:
    homes, folder = homes_of(source, shard), Path(shard).parent
    beside = posixpath.join(homes[0].top, folder)
    if image_root:
        named = Home(image_root)
        return PictureRoot([named, *homes], named.top, beside, IMAGE_ROOT)
    roots = (
        PictureRoot(homes, posixpath.join(homes[0].top, start), beside, str(start))
        for start in (folder, *folder.parents)
    )
    return max(roots, key=lambda root: root.count_found(typed))


def _suggested_root(source: Folder, shard: str, typed: Collection[str]) -> str | None:
    """The nearest folder that has most of the pictures. It looks at names alone."""
    few = sorted(typed)[:8]
    absolute = [posixpath.dirname(path) for path in few if path.startswith("/")]
    near = [os.path.commonpath(absolute)] if absolute else _surroundings(source, shard)
    counts = {
        folder: _best_root(source, shard, LocalFolder(folder), few).count_found(few)
        for folder in islice(near, 2 * _FOLDERS_SEARCHED)
        if os.access(folder, os.X_OK)
    }
    return max(filter(counts.get, counts), key=counts.__getitem__, default=None)


def _surroundings(source: Folder, shard: str) -> Iterator[str]:
    """Where the shard really lies, and around it, but not in another dataset's folder."""
    own, depth = Path(source.location, shard).parent.resolve(), len(Path(shard).parents)
    yield from (folder for folder, _, _ in islice(os.walk(own), _FOLDERS_SEARCHED))
    for level, above in enumerate(own.parents[: depth - 1 + _LEVELS_ABOVE]):
        yield str(above)
        for name in sorted(next(os.walk(above), ("", [], []))[1]) if level < depth else ():
            # Outside the source, a neighbour may be of any size.
            limit = _FOLDERS_SEARCHED if level < depth - 1 else _NEIGHBOURS_FOLDERS
            tree = list(islice(os.walk(above / name), limit))
            if not any(is_data(file) for _, _, files in tree for file in files):
                yield from (folder for folder, _, _ in tree)


def _as_folder(typed: str, home: Home, path: str) -> PictureFile | RowRejected | None:
    names = (name for name in home.folder.children(path) if is_picture_name(name))
    paths = [f"{path}/{name}" for name in sorted(names, key=_naturally) if name[0] != "."]
    states = _states(home, set(paths))
    if len(states) < len(paths):
        return _unsafe(typed, f"has a frame that leads through a link {_OUTSIDE}")
    frames = tuple(PictureFile(home.folder, one, states[one]) for one in paths)
    return PictureFile(home.folder, path, None, frames) if frames else None


def _naturally(name: str) -> tuple[list[str | int], str]:
    """2.png comes before 10.png."""
    pieces = enumerate(re.split(r"([0-9]+)", posixpath.splitext(name)[0]))
    return [int(piece) if number % 2 else piece for number, piece in pieces], name


def _states(home: Home, paths: set[str]) -> dict[str, FileState | None]:
    if home.folder.is_remote and len(paths) <= 2:
        return {path: home.folder.entry(path) for path in paths}  # Cheaper than a listing.
    return home.folder.pictures(home.base, paths) if paths else {}


def _cleaned(typed: str) -> str | RowRejected:
    path = typed.strip().replace("\\", "/")
    if not path:
        return RowRejected("missing_image", "the path is empty")
    if "://" in path or re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/|data:", path):
        return _unsafe(typed, "is a URL, or a path on a Windows drive")
    if len(path) > _LONGEST_PATH or re.search(r"[\x00-\x1f\ud800-\udfff]", path):
        return _unsafe(typed, "is no file name")
    return posixpath.normpath(path)


def _unsafe(typed: str, cause: str) -> RowRejected:
    # A signed URL must not carry its secret into the store.
    shown = re.sub(r"(?<=://)[^/]*@|\?.*", "", typed, flags=re.DOTALL)[:200]
    return RowRejected("unsafe_image_path", f"{shown!r} {cause}")
