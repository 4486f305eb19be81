"""Digests of a purged row's text and file names, which keep those from coming back."""

import json
import re
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mm_assets.io.digests import digest_bytes, digest_json
from mm_assets.store.files.interface import Files
from mm_assets.store.files.local import LocalFiles
from mm_assets.store.files.memo import MEMO

# What may stand around a file's name, in a path or in a sentence that quotes one.
# Dagster's history is JSON, in which a letter such as ë is an escape.
_PIECE = re.compile(r"""(?:[^/\\'",]+|\\u[0-9a-f]{4})+""")
_ESCAPES = re.compile(r"(?:\\u[0-9a-f]{4})+")
_OWN_MEMO = re.compile(rf"{MEMO}/([0-9a-f]{{64}}|[0-9a-f]{{32}}\.tmp|survey)")
_ONLY_A_DIGEST = re.compile(rb'\["[0-9a-f]{64}", "[0-9a-f]{64}"\]')


def text_id(texts: Iterable[str]) -> str:
    """Without spacing, which depends on where the row's pictures stand."""
    return digest_json(["text", "".join("".join(texts).split())])


def path_id(config: str, path: str) -> str:
    """In another config the same path is another file."""
    return digest_json(["path", config, path.strip()])


def pathless_id(text: str) -> str:
    """Stands in for the paths of a purged row with this `text_id`, where they are not known."""
    return digest_json(["pathless", text])


def name_id(path: str) -> str:
    return _piece_id(["", *_PIECE.findall(path)][-1])


@dataclass(frozen=True)
class Purged:
    pictures: Set[str]
    """The digests of files and of pixels."""
    names: Set[str]

    def without_names(self, text: str) -> str:
        def kept(piece: re.Match[str]) -> str:
            return "…" if _piece_id(piece[0]) in self.names else piece[0]

        return _PIECE.sub(kept, text) if self.names else text

    def is_in(self, value: Any) -> bool:
        """Whether a JSON value names one of the pictures, or holds its digest."""
        return any(t in self.pictures or self.without_names(t) != t for t in _texts(value))

    def is_in_memo(self, data: bytes) -> bool:
        with suppress(ValueError):
            return bool(self.pictures or self.names) and self.is_in(json.loads(data))
        return False

    def storable(self, value: Any) -> Any:
        """For a memo. A table of picture files is of use without some of them."""
        if not (self.pictures or self.names) or not self.is_in(value):
            return value
        if isinstance(value, dict) and all(map(_is_stamped_digest, value.values())):
            return {path: one for path, one in value.items() if not self.is_in([path, one])}
        return None


def memos(files: Files) -> Iterator[tuple[Files, str, bytes]]:
    """Each that holds more than a file's digest, on this machine and in a bucket."""
    places = [files] if isinstance(files, LocalFiles) else [LocalFiles(files.local_folder), files]
    for place in places:
        for name in filter(_OWN_MEMO.fullmatch, place.list(MEMO)):
            with suppress(FileNotFoundError):
                if not _ONLY_A_DIGEST.fullmatch(data := place.read(name)):
                    yield place, name, data


def _piece_id(piece: str) -> str:
    piece = _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), piece)
    return digest_bytes(f"name\0{piece.strip()}".encode(errors="replace"))


def _is_stamped_digest(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(type(one) is str for one in value)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts(list(value.items()))
    elif isinstance(value, list | tuple):
        for one in value:
            yield from _texts(one)
