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


def data_files(
    folder: Folder, sizes: dict[str, int]
) -> tuple[dict[str, int], dict[str, str], tuple[str, ...]]:
    """Of a folder's files: the size of each that may hold rows; why others are not part of the
    saved dataset around them, worded to follow their names; and how the paths in stores start.
    """
    markers = _loaded(folder, sizes, MARKER).items()
    stores = tuple(
        posixpath.join(home, "")
        for home, marker in markers
        if marker.keys() - {"export"} == {"format"} and type(marker["format"]) is int
    )
    paths = [path for path in sizes if not path.startswith(stores)]
    lists, listed = _saved_datasets(folder, paths)
    own_folders = {*lists, *(posixpath.dirname(p) for p in paths if posixpath.basename(p) == _INFO)}
    # A listed file that is missing stays, to fail by name.
    data, unlisted = {path: sizes.get(path, 0) for path in listed}, {}
    for path in (path for path in paths if path not in listed):
        home, name = posixpath.split(path)
        tells = name in (_INFO, "dataset_infos.json") or (
            home in lists and name in (_STATE, _SPLITS)
        )
        if tells or (home in own_folders and _LEFT_BY_DATASETS.fullmatch(name)):
            continue
        if lists and (nearest := next(filter(None, map(lists.get, _homes(path))), None)):
            unlisted[path] = (
                f"is not among the data that {nearest} lists. To read it, move it out of there."
            )
        else:
            data[path] = sizes[path]
    return data, unlisted, stores


def _saved_datasets(folder: Folder, paths: Collection[str]) -> tuple[dict[str, str], set[str]]:
    """Each folder that `save_to_disk` wrote, with its file that lists the data; and that data."""
    saved = _loaded(folder, paths, _SPLITS).items()
    splits = {home: one["splits"] for home, one in saved if isinstance(one.get("splits"), list)}
    lists, listed = {home: posixpath.join(home, _SPLITS) for home in splits}, set[str]()
    for home, state in _loaded(folder, paths, _STATE).items():
        above, split = posixpath.split(home)
        # Saving again with fewer splits leaves the others' folders, which the one above disowns.
        disowned = home and split not in splits.get(above, [split])
        if isinstance(files := state.get("_data_files"), list):
            lists[home] = (
                posixpath.join(above, _SPLITS) if disowned else posixpath.join(home, _STATE)
            )
            own = (
                str(one.get("filename")) for one in files if isinstance(one, dict) and not disowned
            )
            listed.update(posixpath.join(home, posixpath.basename(name)) for name in own)
    return lists, listed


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


def _loaded(folder: Folder, paths: Collection[str], name: str) -> dict[str, dict[str, Any]]:
    """By folder, the objects in the files of that name. A file may merely have such a name."""
    found = {}
    for path in (path for path in paths if posixpath.basename(path) == name):
        with suppress(ValueError, RecursionError):
            found[posixpath.dirname(path)] = _parsed(folder, path)
    return found


def _parsed(folder: Folder, path: str) -> dict[str, Any]:
    if (state := folder.entry(path)) is None or not 0 < state.size <= _LARGEST:
        return {}
    value = json.loads(folder.read(path, 0, state.size))
    return value if isinstance(value, dict) else {}
