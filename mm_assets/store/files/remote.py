"""A store's files at a URL, such as s3://bucket/prefix."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mm_assets.errors import StoreError
from mm_assets.io.bucket import Bucket
from mm_assets.io.digests import Memo, digest_json
from mm_assets.io.folder import Entry, FileState
from mm_assets.io.hub_bucket import HubBucket
from mm_assets.io.s3 import Guard, S3Bucket, open_bucket, writable
from mm_assets.settings.fields import holds_credentials
from mm_assets.store.files.lease import Lease, lease_holder
from mm_assets.store.files.local import clear_drafts
from mm_assets.store.files.local_copy import LocalCopy, user_folder
from mm_assets.store.files.memo import MEMO, StoreMemo
from mm_assets.store.files.survey import FINDINGS, RECORDS, Survey
from mm_assets.store.records import Damaged, FileRef

# What cannot be learnt without downloading a source, or a release's rows.
_SHARED_KINDS = ("shard", "outline", "pictures", "listed")
# Any build may add to these at any time, since the same name means the same thing.
_HARMLESS = ("data/", *RECORDS, "scratch/")


def folder_for(location: str) -> Path:
    """For this machine's scratch files, where a store cannot hold them."""
    readable = re.sub(r"[^\w.-]+", "-", location)[:80]
    return user_folder() / "stores" / f"{readable}-{digest_json(location)[:12]}"


class RemoteFiles:
    """Remembers no listing. May be pickled, and used on both sides of a fork."""

    def __init__(self, url: str, copy: LocalCopy) -> None:
        if holds_credentials(url):
            # Messages and the local folder's name repeat the URL.
            raise StoreError(
                "A store's URL must hold no credentials; give them in the environment."
            )
        self.local_folder = folder_for(url := url.rstrip("/"))
        self._bucket = (
            HubBucket(url, Memo(self.local_folder / MEMO))
            if url.startswith("hf://datasets/")
            else open_bucket(url)
        )
        self._copy = copy
        self._lease: Lease | None = None
        self._survey: Survey | None = None
        self.memo = _SharedMemo(self.local_folder / MEMO, self._bucket)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lease": None, "_survey": None}

    def stop_writing(self) -> None:
        """Also the notes that reading leaves for other machines."""
        self._bucket.read_only = True

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        read = partial(self._bucket.read, name, start, length)
        if (survey := self._survey) and name.startswith(RECORDS) and not (start or length):
            return survey.answer(name, lambda: read().decode("latin-1")).encode("latin-1")
        copied = self._copy.read(name, start, length)
        return read() if copied is None else copied

    @contextlib.contextmanager
    def surveying(self) -> Iterator[None]:
        self._survey = survey = Survey(self._bucket)
        try:
            yield
        finally:
            self._survey = None
        survey.save()

    def write(self, name: str, data: bytes) -> None:
        writable(self._bucket).write(name, data, self._guard(name))

    def swap(self, name: str, expected: bytes | None, data: bytes) -> bool:
        return writable(self._bucket).swap(name, expected, data, self._guard(name))

    def adopt(self, name: str, temporary: Path, sha256: str | None = None) -> None:
        writable(self._bucket).upload(name, temporary, sha256, self._guard(name))
        if sha256:
            self._copy.keep(sha256, temporary)
        temporary.unlink(missing_ok=True)

    def touch(self, name: str) -> None:
        S3Bucket(writable(self._bucket).url, patient=False).write(name, b"")

    def delete(self, name: str) -> None:
        writable(self._bucket).delete(name, self._guard(name))
        if not name.startswith("scratch/"):
            self._copy.evict(name)
            writable(self._bucket).delete(f"{FINDINGS}/{name}")

    def list(self, folder: str) -> dict[str, Entry]:
        return {name: Entry(s.size, s.changed_at) for name, s in self._bucket.list(folder).items()}

    def walk(self, folder: str = "") -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError):  # As some servers say of an empty prefix.
            yield from self._bucket.list(folder)

    def digest(self, name: str) -> str | None:
        try:
            sha256 = self._hash(name, self._bucket.marked_state(name))
        except FileNotFoundError:
            return None
        self._copy.doubt(sha256)
        return sha256

    def holds(self, file: FileRef) -> bool:
        """Two small requests. An object that another program wrote is hashed, once."""

        def digest() -> str:
            state = self._bucket.marked_state(file.name)
            if state.size != file.size:
                return ""
            return self._known_digest(file.name, state) or self.memo.remember(
                ["object", file.name, state.stamp], partial(self._hash, file.name, state)
            )

        try:
            survey = self._survey
            return file.sha256 == (survey.answer(file.name, digest) if survey else digest())
        except FileNotFoundError:
            return False

    def fetch(self, file: FileRef) -> Path:
        def download() -> Iterator[bytes]:
            try:
                yield from self._bucket.chunks(file.name, file.size)
            except FileNotFoundError:
                raise Damaged(file.name, "is missing") from None

        path = self._copy.fetch(file, download)
        # The fault may have been the network's; if it is the object's, the next build must know.
        if path is None and self.digest(file.name) == file.sha256:
            path = self._copy.fetch(file, download)
        if path is None:
            raise Damaged(file.name, "does not match its digest")
        return path

    @contextlib.contextmanager
    def lock(self, holder: str, timeout: float, on_wait: Callable[[str], None]) -> Iterator[None]:
        lease = Lease(writable(self._bucket), holder)
        lease.acquire(timeout, on_wait)
        self._lease = lease
        try:
            clear_drafts(self.local_folder)
            yield
        finally:
            self._lease = None
            lease.release()

    def lock_holder(self) -> str | None:
        return lease_holder(self._bucket) if isinstance(self._bucket, S3Bucket) else None

    def _guard(self, name: str) -> Guard | None:
        if survey := self._survey:
            survey.doubt(name)
        if self._lease is None:
            return None
        return partial(self._lease.require, renew=not name.startswith(_HARMLESS))

    def _hash(self, name: str, state: FileState) -> str:
        """Leaves a finding in the store where the result is news, for every other machine."""
        digest = hashlib.sha256()
        for chunk in self._bucket.chunks(name, state.size):
            digest.update(chunk)
        sha256 = digest.hexdigest()
        if sha256 != self._known_digest(name, state):
            with contextlib.suppress(StoreError):  # A reader's keys may not write.
                finding = json.dumps([state.stamp, sha256]).encode()
                writable(self._bucket).write(f"{FINDINGS}/{name}", finding)
        return sha256

    def _known_digest(self, name: str, state: FileState) -> str | None:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            stamp, sha256 = json.loads(self._bucket.read(f"{FINDINGS}/{name}"))
            if stamp == state.stamp:
                return str(sha256)
        return state.sha256


class _SharedMemo(StoreMemo):
    """Keeps what is known of the source in the store as well, so one machine hashes for all."""

    def __init__(self, folder: Path, bucket: Bucket) -> None:
        super().__init__(folder)
        self._bucket = bucket

    def _read(self, key: Any) -> bytes:
        try:
            return super()._read(key)
        except OSError:
            if key[0] not in _SHARED_KINDS:
                raise
        super()._write(key, data := self._bucket.read(f"{MEMO}/{digest_json(key)}"))
        return data

    def _write(self, key: Any, data: bytes) -> None:
        super()._write(key, data)
        if key[0] in _SHARED_KINDS:
            with contextlib.suppress(StoreError):
                writable(self._bucket).write(f"{MEMO}/{digest_json(key)}", data)
