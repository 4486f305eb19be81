"""A folder of pictures or clips with a `.txt` each, read as one shard of JSON Lines."""

import json
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator

from mm_assets.errors import ShardChanged
from mm_assets.io.digests import Memo, digest_bytes, digest_json
from mm_assets.io.folder import FileState, Folder
from mm_assets.sources.containers import CAPTIONS
from mm_assets.sources.containers.base import LONGEST_ROW
from mm_assets.sources.pictures.values import is_clip_name, is_picture_name
from mm_assets.threads import map_ahead, once

_FIELDS = {".txt": "text", ".caption": "caption"}
_NO_CAPTION = re.compile(r"(readme|licen[sc]e|notes?|classes|requirements|.*prompts?)$", re.I)
_BOXES = re.compile(r"\d+( +[\d.e-]+){4,} *(\n|$)")
_VERSION = 1
_REMOTE_READERS = 16


def is_caption_name(path: str) -> bool:
    return path.lower().endswith(tuple(_FIELDS))


def captioned_folders(pictures: Iterable[str], texts: Iterable[str]) -> dict[str, list[str]]:
    """The shard of each folder in which a picture has a caption, and its pictures and texts."""
    files = defaultdict(list)
    for path in texts:
        files[posixpath.dirname(path)].append(path)
    stems = {_stem(path) for paths in files.values() for path in paths}
    captioned = set()
    for path in pictures if stems else ():
        if (home := posixpath.dirname(path)) in files:
            files[home].append(path)
            if _stem(path) in stems:
                captioned.add(home)
    return {posixpath.join(home, CAPTIONS): sorted(files[home]) for home in captioned}


class CaptionLines:
    """Stands for the shard's file, as the folder was when first looked at."""

    def __init__(self, folder: Folder, shard: str, paths: list[str], memo: Memo) -> None:
        self._folder, self._shard, self._paths, self._memo = folder, shard, paths, memo

    def entry(self, path: str) -> FileState:
        return self._state()

    def read(self, path: str, start: int, end: int) -> bytes:
        return self._checked_lines()[start:end]

    @once
    def _texts(self) -> dict[str, FileState]:
        named = filter(is_caption_name, self._paths)
        states = self._folder.pictures(posixpath.dirname(self._shard), named)
        return {path: state for path, state in states.items() if state}

    @once
    def _state(self) -> FileState:
        """Reads no caption while all have the stamps that they had."""
        states = self._texts().values()
        stamp = digest_json([_VERSION, self._paths, [state.stamp for state in states]])
        size, sha256 = self._memo.remember(
            ["captions", self._folder.location, stamp],
            lambda: [len(self._lines()), digest_bytes(self._lines())],
        )
        return FileState(size, stamp, max((s.changed_at for s in states), default=0.0), sha256)

    @once
    def _checked_lines(self) -> bytes:
        if digest_bytes(self._lines()) != self._state().sha256:
            raise ShardChanged(self._shard)
        return self._lines()

    @once
    def _lines(self) -> bytes:
        return "".join(f"{json.dumps(row)}\n" for row in self._rows()).encode()

    def _rows(self) -> Iterator[dict[str, str | None]]:
        """A picture with no caption, or a caption with no picture, is a row that is rejected."""
        paths, local = list(self._texts()), not self._folder.is_remote
        texts = map_ahead(self._text, paths, _REMOTE_READERS, 4 * _REMOTE_READERS, lambda _: local)
        captions: dict[str, dict[str, str]] = defaultdict(dict)
        for path, text in zip(paths, texts, strict=True):
            # YOLO keeps its labels in such files, and they are no caption.
            name = "boxes" if _BOXES.match(text) else _FIELDS[posixpath.splitext(path)[1].lower()]
            captions[_stem(path)][name] = text
        pictures = [path for path in self._paths if not is_caption_name(path)]
        for path in sorted(pictures, key=is_clip_name):  # So a clip moves no picture's row.
            caption = captions.get(_stem(path), {})
            yield {"file_name": posixpath.basename(path), "text": None, **caption}
        for stem in sorted(captions.keys() - map(_stem, pictures)):
            if not _NO_CAPTION.match(name := posixpath.basename(stem)):
                yield {"file_name": f"{name}.png", "text": None, **captions[stem]}

    def _text(self, path: str) -> str:
        size = min(self._texts()[path].size, LONGEST_ROW)
        data = self._folder.read(path, 0, size) if size else b""
        encoding = json.detect_encoding(data)
        try:
            text = data.decode(encoding)
        except UnicodeError:  # A stray byte becomes a lone surrogate, which rejects its row alone.
            text = data.decode(errors="surrogateescape")
        return re.sub(r"\r\n?", "\n", text).strip()


def _stem(path: str) -> str:
    """The same for `a.png`, `a.txt` and `a.png.txt`."""
    stem = unicodedata.normalize("NFC", posixpath.splitext(path)[0])
    return posixpath.splitext(stem)[0] if is_picture_name(stem) or is_clip_name(stem) else stem
