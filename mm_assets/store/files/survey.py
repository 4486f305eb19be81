"""What a plan asks of a bucket, from a few listings in place of requests for every file.

One object remembers each receipt and digest under the stamp that its file had in a listing.
"""

import json
import zlib
from collections.abc import Callable
from contextlib import suppress

from mm_assets.errors import StoreError
from mm_assets.io.bucket import Bucket
from mm_assets.io.s3 import writable

FINDINGS = "scratch/findings"
RECORDS = ("receipts/", "references/")
"""Small files, whose text is remembered."""
_NAME = "scratch/memo/survey"
_FOLDERS = (*RECORDS, "data/")


class Survey:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        listed = (pair for folder in _FOLDERS for pair in bucket.list(folder[:-1]).items())
        self._stamps = {name: f"{state.stamp}:{state.changed_at}" for name, state in listed}
        self._doubted = {name.removeprefix(f"{FINDINGS}/") for name in bucket.list(FINDINGS)}
        self._known: dict[str, list[str]] = {}
        with suppress(FileNotFoundError, zlib.error):
            known = json.loads(zlib.decompress(bucket.read(_NAME))).items()
            self._known = {name: one for name, one in known if one[0] == self._stamps.get(name)}
        self._remembered = len(self._known)

    def answer(self, name: str, ask: Callable[[], str]) -> str:
        """Raises `FileNotFoundError`."""
        if not name.startswith(_FOLDERS) or name in self._doubted:
            return ask()
        if name not in self._stamps:
            raise FileNotFoundError(name)
        if name not in self._known:
            self._known[name] = [self._stamps[name], ask()]
        return self._known[name][1]

    def doubt(self, name: str) -> None:
        """For a file that this process has changed since the listing."""
        self._doubted.add(name)

    def save(self) -> None:
        if len(self._known) > self._remembered:
            with suppress(StoreError):  # A reader's keys may not write.
                writable(self._bucket).write(_NAME, zlib.compress(json.dumps(self._known).encode()))
