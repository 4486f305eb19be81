"""The releases that have been opened, kept in memory for as long as the store agrees with them."""

import threading
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache

from starlette.exceptions import HTTPException

from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.lineage.diff import Diff, diff
from mm_assets.report.listing import Listing
from mm_assets.report.searching import Search
from mm_assets.report.subject import Subject, find_subject
from mm_assets.store import exclusions, releases
from mm_assets.store.last_build import LAST_ATTEMPT
from mm_assets.store.pages import LAST_BUILD
from mm_assets.store.records import Damaged
from mm_assets.store.store import RECEIPTS, Store

_RELEASES = 3
"""Both sides of a comparison, and one more. Each takes about 150 bytes a row."""
_STAGES = ("validated_rows", "eval_overlap", "tokenized_rows")


class Shelf:
    """Each request looks at the exclusions, so a row is hidden from the moment it is excluded."""

    def __init__(self, location: str) -> None:
        self.store = Store.existing(location)
        # What it works out stays in memory, so that it can write nothing that a purge has removed.
        self.store.files.memo.storable = lambda _: None
        self._lock, self._exclusions = threading.Lock(), list[str]()
        self._released = lru_cache(_RELEASES)(self._open_release)
        self._last_build = lru_cache(1)(self._open_last_build)
        self._compared = lru_cache(1)(self._compare)

    def release_id(self, name: str) -> str:
        try:
            return releases.find_id(self.store, name)
        except Damaged:
            raise
        except StoreError as error:
            raise HTTPException(404, str(error)) from None

    def open(self, name: str) -> tuple[Subject, Search]:
        """The last build's subject may say more than the release that it shares a search with."""
        files = self.store.files
        with self._lock:
            if (entries := list(files.list(exclusions.FOLDER))) != self._exclusions:
                self._released.cache_clear()
                self._last_build.cache_clear()
                self._exclusions = entries
            if name != LAST_BUILD:
                search = self._release(self.release_id(name))
                return search.listing.subject, search
            folders = (releases.RELEASES, *(f"{RECEIPTS}/{stage}" for stage in _STAGES))
            pointers = map(self.store.read, (LAST_ATTEMPT, releases.CURRENT))
            return self._last_build((*pointers, *(tuple(files.list(one)) for one in folders)))

    def prepare(self, name: str) -> None:
        """Opens a release and its tokenizer, while the user reads the page that leads to them."""
        with suppress(MMAssetsError, HTTPException):
            if (subject := self.open(name)[0]).partitions:
                subject.vocabulary()

    def diff(self, old: str, new: str) -> Diff:
        return self._compared(old, new, (self._edition(old), self._edition(new)))

    def _edition(self, release: str) -> int:
        """The same release may be published again, with other settings or a source that moved."""
        return hash(self.store.read(releases.provenance_name(release)))

    def _release(self, release: str) -> Search:
        return self._released(release, self._edition(release))

    def _open_release(self, release: str, _state: Hashable) -> Search:
        return Search(Listing(find_subject(self.store, release, None)))

    def _open_last_build(self, _state: Hashable) -> tuple[Subject, Search]:
        subject = find_subject(self.store, None, None)
        search = self._release(subject.release) if subject.release else Search(Listing(subject))
        return subject, search

    def _compare(self, old: str, new: str, _state: Hashable) -> Diff:
        return diff(self.store.location, old, new)
