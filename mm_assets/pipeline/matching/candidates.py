"""Tells which of the pictures that a hash proposes are copies, comparing few of them in full.

Frames of one scene all have nearly one hash, so each may be proposed thousands of others.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from mm_assets.sources.pictures import sketches

_GREY = np.array([299, 587, 114], np.float32)
"""`copy_gap`'s grey in thousandths. Those are whole numbers, so equal gaps are exactly equal."""
_MOST = 1000 * sketches.MOST_LEVELS
_AT_ONCE = 32
"""So many thumbnails stay in a core's cache."""
_MOST_RANKED = 64
"""Any copy settles a row. To rank them all would cost as many steps as there are pairs."""


class Shelf:
    """Thumbnails by their pictures' numbers in an index."""

    def __init__(self, thumbnails: Mapping[int, np.ndarray]) -> None:
        self.thumbnails = thumbnails
        self.greys = np.stack([_grey(one) for one in thumbnails.values()])
        self.places = np.zeros(max(thumbnails) + 1, np.int64)
        """Of each number, in `greys`."""
        self.places[list(thumbnails)] = np.arange(len(thumbnails))


class Candidates:
    """Of one picture. `left` has the numbers still to be compared, and a caller may drop some."""

    def __init__(self, thumbnail: np.ndarray, shelf: Shelf, numbers: np.ndarray) -> None:
        self._thumbnail, self._grey, self._shelf = thumbnail, _grey(thumbnail), shelf
        self.left = numbers

    def copies(self) -> Iterator[int]:
        greys, places = self._shelf.greys, self._shelf.places
        while len(self.left):
            number, self.left = int(self.left[0]), self.left[1:]
            gaps = greys[places[number]] - self._grey
            pixels = [gaps.argmin(), gaps.argmax()]
            if np.abs(gaps[pixels]).max() > _MOST:
                # Where this one differs, as where something has moved, most others differ too.
                there = greys[places[self.left, None], pixels] - self._grey[pixels]
                self.left = self.left[(np.abs(there) <= _MOST).all(axis=1)]
            elif sketches.copy_gap(self._thumbnail, self._shelf.thumbnails[number]) is not None:
                yield number

    def nearest(self) -> int | None:
        """Of the first few copies, the one whose grey differs least, and then the lowest number."""
        if (first := next(self.copies(), None)) is None or not len(self.left):
            return first
        numbers = np.append(self.left[:_MOST_RANKED], first)
        ranked = numbers[np.lexsort((numbers, self._largest_gaps(numbers)))]
        self.left = ranked[: np.argmax(ranked == first)]
        return next(self.copies(), first)

    def _largest_gaps(self, numbers: np.ndarray) -> np.ndarray:
        import faiss

        places, own = self._shelf.places[numbers], self._grey[None]
        some = (places[n : n + _AT_ONCE] for n in range(0, len(places), _AT_ONCE))
        greys = (self._shelf.greys[part] for part in some)
        return np.hstack([faiss.pairwise_distances(own, g, faiss.METRIC_Linf)[0] for g in greys])


def _grey(thumbnail: np.ndarray) -> np.ndarray:
    return thumbnail.reshape(-1, 3).astype(np.float32) @ _GREY
