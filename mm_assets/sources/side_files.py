"""Files that hold no rows, and tell of the files beside them.

They are a store's marker, what `datasets` saves with its data, and LLaMA-Factory's descriptions.
"""

import json
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath
from typing import Any

from mm_assets.io.folder import Folder
from mm_assets.sources.containers.base import Unreadable
from mm_assets.store.store import MARKER

_INFO, _STATE, _SPLITS = "dataset_info.json", "state.json", "dataset_dict.json"
_DESCRIBING = ("formatting", "ranking", "columns", "tags")
_LEFT_BY_DATASETS = re.compile(r"(cache-.*|indices)\.arrow")
_LARGEST = 2**24


def stores_among(folder: Folder, paths: Collection[str]) -> tuple[str, ...]:
    """How the paths inside each store start."""
    markers = ((path, _loaded(folder, path)) for path in _named(paths, MARKER))
    return tuple(
        path.removesuffix(MARKER)
        for path, marker in markers
        if marker.keys() == {"format"} and type(marker["format"]) is int
    )


class SavedDatasets:
    """What `datasets` says of a source's files."""

    def __init__(self, folder: Folder, paths: Collection[str]) -> None:
        self.listed: set[str] = set()
        """The data files that `save_to_disk` wrote, which may be missing."""
        self._lists: dict[str, str] = {}
        """Each folder that `save_to_disk` wrote, and its file that lists the data."""
        self._described = set(map(posixpath.dirname, _named(paths, _INFO)))
        splits = {path: _loaded(folder, path).get("splits") for path in _named(paths, _SPLITS)}
        for path, names in splits.items():
            if isinstance(names, list):
                self._lists[posixpath.dirname(path)] = path
        for path in _named(paths, _STATE):
            if not isinstance(files := _loaded(folder, path).get("_data_files"), list):
                continue
            home = posixpath.dirname(path)
            above, split = posixpath.split(home)
            names = splits.get(parent := posixpath.join(above, _SPLITS))
            # Saving again with fewer splits leaves the others' folders.
            if home and isinstance(names, list) and split not in names:
                self._lists[home] = parent
                continue
            self._lists[home] = path
            own = (str(one.get("filename")) for one in files if isinstance(one, dict))
            self.listed.update(posixpath.join(home, posixpath.basename(name)) for name in own)

    def is_side_file(self, path: str) -> bool:
        home, name = posixpath.split(path)
        if name in (_INFO, "dataset_infos.json"):
            return True
        if home in self._lists and name in (_STATE, _SPLITS):
            return True
        own_folder = home in self._lists or home in self._described
        return own_folder and path not in self.listed and bool(_LEFT_BY_DATASETS.fullmatch(name))

    def why_unlisted(self, path: str) -> str | None:
        """Worded to follow the file's name."""
        lists = (self._lists.get(home) for home in _homes(path) if self._lists)
        if path in self.listed or not (nearest := next(filter(None, lists), None)):
            return None
        return f"is not among the data that {nearest} lists. To read it, move it out of there."


class Descriptions:
    """The entries of LLaMA-Factory's `dataset_info.json` files, each read once."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._entries = cache(self._read)

    def of(self, shard: str) -> dict[str, Any] | None:
        """The nearest that names a shard or its folder. Raises `Unreadable` or `OSError`."""
        for home in _homes(shard):
            found = {
                key: {name: entry[name] for name in _DESCRIBING if name in entry}
                for key, (target, entry) in self._entries(home).items()
                if f"/{shard}/".startswith(posixpath.join(target, ""))
            }
            first = next(iter(found.values()), None)
            if any(other != first for other in found.values()):
                raise Unreadable(
                    f"is described in different ways by {' and '.join(map(repr, found))} in "
                    f"{posixpath.join(home, _INFO)}. Keep one of those entries."
                )
            if found:
                return first
        return None

    def _read(self, home: str) -> dict[str, tuple[str, dict[str, Any]]]:
        path = posixpath.join(home, _INFO)
        try:
            entries = _parsed(self._folder, path)
        except (ValueError, RecursionError) as error:
            raise Unreadable(
                f"may be described by {path}, which is not JSON ({error}). Mend or remove that."
            ) from error
        except PermissionError:
            # A bucket that may not be listed gives that answer for a file that it lacks.
            if not (self._folder.is_remote and self._folder.only_file):
                raise
            return {}
        return {
            key: (self._target(home, entry["file_name"]), entry)
            for key, entry in entries.items()
            if isinstance(entry, dict) and isinstance(entry.get("file_name"), str)
        }

    def _target(self, home: str, file_name: str) -> str:
        """From the source, after a slash. `file_name` may be absolute."""
        top = posixpath.normpath(f"/{self._folder.location.strip('/')}")
        whole = posixpath.normpath(posixpath.join(top, home, file_name.replace("\\", "/")))
        return f"/{posixpath.relpath(whole, top)}".removesuffix(".")


def _homes(path: str) -> Iterator[str]:
    """The folders above it, nearest first."""
    return ("/".join(parent.parts) for parent in PurePosixPath(path).parents)


def _named(paths: Collection[str], name: str) -> list[str]:
    return [path for path in paths if posixpath.basename(path) == name]


def _loaded(folder: Folder, path: str) -> dict[str, Any]:
    """Empty for a file that merely has such a name."""
    with suppress(ValueError, RecursionError):
        return _parsed(folder, path)
    return {}


def _parsed(folder: Folder, path: str) -> dict[str, Any]:
    if (state := folder.entry(path)) is None or not 0 < state.size <= _LARGEST:
        return {}
    value = json.loads(folder.read(path, 0, state.size))
    return value if isinstance(value, dict) else {}
