"""The build lock of a remote store: an object that its holder keeps rewriting.

Every change is a conditional write, so two claims cannot both succeed. No decision compares two
machines' clocks: a lease's age comes from the server's clock alone, or from how long one waiter
has seen it stand still.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable

from pydantic import BaseModel, ValidationError

from mm_assets.errors import StoreError
from mm_assets.io.s3 import S3Bucket

NAME = "scratch/locks/lease"
SECONDS = 60.0
"""A lease that has not been renewed for this long may be taken."""
_BEATS = 6
_POLL_SECONDS = 1.0
_REWRITE_TRIES = 5


class _Claim(BaseModel):
    holder: str | None
    """None once it has been given back. Not every server has a conditional delete."""
    token: str
    beat: int = 0
    seconds: float


def _look(bucket: S3Bucket) -> tuple[bytes | None, _Claim | None]:
    """The object, and the claim in it unless that is given back or has expired."""
    try:
        # In this order a renewal in between makes the claim seem younger, never older.
        data, age = bucket.read(NAME), bucket.age(NAME)
    except FileNotFoundError:
        return None, None
    try:
        claim = _Claim.model_validate_json(data)
    except ValidationError:
        claim = _Claim(holder="another build", token="", seconds=SECONDS)
    return data, claim if claim.holder and (age or 0) < claim.seconds else None


def lease_holder(bucket: S3Bucket) -> str | None:
    _, claim = _look(bucket)
    return claim.holder if claim else None


class Lease:
    def __init__(self, bucket: S3Bucket, holder: str) -> None:
        self._bucket = bucket
        # A missed beat is made up by the next, and a lease that is not given back expires.
        self._hasty = S3Bucket(bucket.url, patient=False)
        self._claim = _Claim(holder=holder, token=uuid.uuid4().hex, seconds=SECONDS)
        self._written: bytes | None = None
        self._renewing = threading.Lock()
        self._renewed = _now()
        self._lost_to: str | None = None
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)

    def acquire(self, timeout: float, on_wait: Callable[[str], None]) -> None:
        started = still_since = time.monotonic()
        seen, told = None, False
        while True:
            data, other = _look(self._bucket)
            now = time.monotonic()
            if data != seen:
                seen, still_since = data, now
            is_free = other is None or now - still_since >= other.seconds
            if is_free and self._write(self._bucket, data, self._claim.holder):
                self._heart.start()
                return
            holder = other.holder if other and other.holder else "another build"
            if not told:
                on_wait(holder)
                told = True
            if now - started >= timeout:
                raise StoreError(
                    f"{self._bucket.url} is held by {holder}. Wait for it to end, or raise "
                    f"lock_timeout. A build that died lets go within {SECONDS:.0f} seconds."
                )
            time.sleep(min(_POLL_SECONDS, started + timeout - now))

    def require(self, *, renew: bool) -> None:
        """Raises unless the lease is held, with at least half of its time to run."""
        age = max(now - then for now, then in zip(_now(), self._renewed, strict=True))
        if renew or age >= self._claim.seconds / 2:
            self._rewrite(self._bucket, self._claim.holder)
        if self._lost_to:
            raise StoreError(
                f"This build's lease on {self._bucket.url} was lost to {self._lost_to}, so it "
                "stops without publishing. It was suspended or cut off for too long, or the lease "
                "was deleted. Build again; finished work is kept."
            )

    def release(self) -> None:
        self._ended.set()
        self._heart.join()
        with contextlib.suppress(StoreError):
            self._rewrite(self._hasty, None)

    def _beat(self) -> None:
        while not self._ended.wait(self._claim.seconds / _BEATS):
            with contextlib.suppress(StoreError):
                self._rewrite(self._hasty, self._claim.holder)

    def _rewrite(self, bucket: S3Bucket, holder: str | None) -> None:
        """Works on an expired lease too: if nobody has taken it, nothing has happened since."""
        with self._renewing:
            for _ in range(_REWRITE_TRIES):
                if self._lost_to or self._write(bucket, self._written, holder):
                    return
                # An earlier beat may have landed and lost its answer.
                self._written, other = _look(bucket)
                if self._claim.token.encode() not in (self._written or b""):
                    self._lost_to = other.holder if other else "another build"
                    return
            raise StoreError(
                f"The server of {bucket.url} refused to renew this build's lease {_REWRITE_TRIES} "
                "times, though nobody took it. Check its support for If-Match, and build again."
            )

    def _write(self, bucket: S3Bucket, expected: bytes | None, holder: str | None) -> bool:
        started = _now()
        self._claim.beat += 1
        data = self._claim.model_copy(update={"holder": holder}).model_dump_json().encode()
        if won := bucket.swap(NAME, expected, data):
            self._written, self._renewed = data, started
        return won


def _now() -> tuple[float, float]:
    """The first clock stops while a machine sleeps, and the second can be set back."""
    return time.monotonic(), time.time()
