"""The clips of an index, which proposes them by their lengths and first frames."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from mm_assets.conversation import Media
from mm_assets.errors import RowRejected
from mm_assets.sources.clips import sketches
from mm_assets.sources.clips.sketches import SKETCH, Thumbnails
from mm_assets.sources.kinds import kind_named

Read = Callable[[Collection[str]], Mapping[str, Any]]

_AT_ONCE = 256
"""So many clips' thumbnails are held at a time, beside the index's own."""


def is_of_a_clip(sketch: str | None) -> bool:
    return len(sketch or "") == 2 * SKETCH.itemsize


def clip_thumbnails(file: BinaryIO, whole: Media, decode: str) -> Thumbnails | None:
    """`whole` describes the file with no range. None if it is damaged where they are taken."""

    def read(numbers: list[int]) -> Iterator[np.ndarray]:
        with kind_named("video").load(file, {"frames": numbers, "decode": decode}) as frames:
            yield from frames

    assert whole.fps
    with suppress(RowRejected):
        return sketches.thumbnails_of(read, whole.frames, whole.fps)
    return None


@dataclass
class ClipCandidates:
    """As `Candidates`, of a clip."""

    is_copy: Callable[[int], bool]
    left: np.ndarray

    def copies(self) -> Iterator[int]:
        while len(self.left):
            number, self.left = int(self.left[0]), self.left[1:]
            if self.is_copy(number):
                yield number

    def nearest(self) -> int | None:
        """In length, so that a clip with many copies is compared with one."""
        return next(self.copies(), None)


class Clips:
    def __init__(self, known: Mapping[str, str | None], first: int, read: Read) -> None:
        """Their numbers in the index count from `first`."""
        self.names, self._sketches = _as_array(dict(sorted(known.items())))
        self._first, self._read = first, read

    def candidates(
        self, asked: Mapping[str, str | None], read: Read, sought: np.ndarray
    ) -> Iterator[tuple[str, ClipCandidates]]:
        names, array = _as_array(asked) if self.names else ([], self._sketches)
        for start in range(0, len(names), _AT_ONCE):
            some = names[start : start + _AT_ONCE]
            if near := dict(self._near(some, array[start : start + _AT_ONCE], sought)):
                needed = np.unique(np.concatenate(list(near.values()))) - self._first
                ours = self._read([self.names[place] for place in needed])
                theirs = {**read(near.keys() - ours.keys()), **ours}
                for name, numbers in near.items():
                    is_copy = partial(self._are_copies, theirs[name], ours)
                    yield name, ClipCandidates(is_copy, numbers[sought[numbers]])

    def _are_copies(self, one: Thumbnails | None, ours: Mapping[str, Any], number: int) -> bool:
        """A damaged clip cannot be cleared, so its sketch decides. The other way could leak."""
        other = ours[self.names[number - self._first]]
        return not (one and other) or sketches.are_copies(one, other)

    def _near(
        self, names: list[str], array: np.ndarray, sought: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each that may have a copy, with the numbers of those, the nearest in length first."""
        # In float32 these sums of products of bytes are exact.
        ours, theirs = (one["means"].astype(np.float32) - 128 for one in (self._sketches, array))
        squares = (theirs**2).sum(1)[:, None] + (ours**2).sum(1) - 2 * theirs @ ours.T
        alike = squares <= ours.shape[1] * sketches.FIRST_FRAME_LEVELS**2
        alike &= sought[self._first :]
        for name, seconds, row in zip(names, array["seconds"].tolist(), alike, strict=True):
            lengths = self._sketches["seconds"][places := np.flatnonzero(row)]
            order = np.argsort(abs(lengths - seconds), kind="stable")
            places = places[order][sketches.last_alike(seconds, lengths[order])]
            if others := [place for place in places.tolist() if self.names[place] != name]:
                yield name, self._first + np.array(others)


def _as_array(known: Mapping[str, str | None]) -> tuple[list[str], np.ndarray]:
    own = {name: sketch for name, sketch in known.items() if sketch and is_of_a_clip(sketch)}
    return list(own), np.frombuffer(bytes.fromhex("".join(own.values())), SKETCH)
