"""Requests to an S3 server, conditional writes among them.

s3fs is the client. obstore reads no AWS profile, tells no server's time, and hangs in a process
that is forked from one that used it, as a DataLoader's workers are.
"""

import base64
import hashlib
import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from mm_assets.errors import StoreError
from mm_assets.io.bucket import PASSING_STATUSES, Bucket, as_state
from mm_assets.io.digests import digest_bytes
from mm_assets.io.folder import FileState
from mm_assets.io.retries import T, asked_wait, describe

Guard = Callable[[], None]
"""Called before each attempt at a write, which it forbids by raising."""

PART_BYTES = 50 << 20
"""s3fs sends a file of twice this size in parts."""
_PROBE = "scratch/locks/probe"
_FIRST_PAUSES = (0.2, 0.6)
_LONGEST_PAUSE = 60.0
_PASSING_CODES = {
    *("SlowDown", "RequestTimeout", "Throttling", "ThrottlingException", "InternalError"),
    *("ConditionalRequestConflict", "NoSuchUpload", "BadDigest"),
}
# botocore's own retries ignore Retry-After and a download that is cut, and would pass a guard by.
# The pool is large so that the lease's heartbeat never queues behind other requests.
_CONFIG = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 128, "read_timeout": 60}
# One stalled heartbeat must end in time for the next, or it would outlast the lease.
_HASTY = {"connect_timeout": 5, "read_timeout": 5}
_SLOWEST_BYTES_A_SECOND = 50_000

# fsspec drops its clients in a forked child, and closing one there would silence the parent's.
_never_closed: dict[int, Any] = {}


class S3Bucket(Bucket):
    _reached = False
    _probed = False

    def __init__(self, url: str, *, is_source: bool = False, patient: bool = True) -> None:
        """One that is not `patient` tries each request once."""
        super().__init__(url, is_source=is_source)
        self._patient = patient

    def age(self, name: str) -> float | None:
        """The seconds since the object was written, by the server's clock alone, if it tells."""
        head = self._head(name)
        now = head["ResponseMetadata"]["HTTPHeaders"].get("date")
        return (parsedate_to_datetime(now) - head["LastModified"]).total_seconds() if now else None

    def marked_state(self, name: str) -> FileState:
        head = self._head(name)
        marks = {key.lower(): value for key, value in head["Metadata"].items()}
        written = head["LastModified"].timestamp()
        stamp = f"{head['ETag']}:{written}:{marks.get('write')}"
        return FileState(head["ContentLength"], stamp, written, marks.get("sha256"))

    def list(self, folder: str) -> dict[str, FileState]:
        """Not by `find`, which starts over at a failure and asks three times of an empty folder."""
        bucket, root = self._split("")
        query = {"Bucket": bucket, "Prefix": root + f"{folder.strip('/')}/".lstrip("/")}
        entries = {}
        while True:
            page = self._ask(
                lambda: self._client.call_s3("list_objects_v2", **query), "listing", folder
            )
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    entries[item["Key"].removeprefix(root)] = as_state(item["Size"], item)
            if not page.get("IsTruncated"):
                return dict(sorted(entries.items()))
            query["ContinuationToken"] = page["NextContinuationToken"]

    def read_version(self, name: str, stamp: str, start: int, end: int) -> bytes | None:
        from fsspec.asyn import sync

        bucket, key = self._split(name)
        query = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{end - 1}"}

        async def get(client: Any) -> bytes | None:
            answer = await client._call_s3("get_object", **query)
            try:
                data, tag = await answer["Body"].read(), answer.get("ETag", "")
            finally:
                answer["Body"].close()
            return data if tag.strip('"') in stamp else None

        return self._ask(lambda: sync(self._client.loop, get, self._client), "reading", name)

    def write(self, name: str, data: bytes, guard: Guard | None = None, **condition: str) -> bool:
        """False if the condition does not hold."""
        options = {"Metadata": _marks(digest_bytes(data)), "timeout": self._time_to_send(len(data))}

        def request() -> bool:
            try:
                self._call("put_object", name, Body=data, **options, **condition)
            except OSError as error:
                status, code, _ = _answer(error)
                if condition and status == 501:
                    _refuse(self, "its server does not implement If-None-Match or If-Match")
                if condition and (status == 412 or code == "NoSuchKey"):
                    return False
                raise
            return True

        return self._ask(request, "writing", name, guard)

    def upload(self, name: str, path: Path, sha256: str | None, guard: Guard | None = None) -> None:
        size = path.stat().st_size
        # A failure repeats one part alone.
        config = {"retries": {"total_max_attempts": 4}} if size >= 2 * PART_BYTES else {}
        options = {"chunksize": PART_BYTES, "max_concurrency": 4, "Metadata": _marks(sha256)}
        options["timeout"] = self._time_to_send(size)

        def request() -> None:
            self._connect(**config).put_file(str(path), self._url_of(name), **options)

        self._ask(request, "writing", name, guard)

    def swap(
        self, name: str, expected: bytes | None, data: bytes, guard: Guard | None = None
    ) -> bool:
        self._require_conditions()
        try:
            condition = {"IfNoneMatch": "*"}
            if expected is not None:
                # The version comes first, so that it is never newer than the bytes compared.
                condition = {"IfMatch": self._head(name)["ETag"]}
                if self.read(name) != expected:
                    return False
            # What stands in the way may be this very write, which landed and lost its answer.
            return self.write(name, data, guard, **condition) or self.read(name) == data
        except FileNotFoundError:
            return False

    def delete(self, name: str, guard: Guard | None = None) -> None:
        with suppress(FileNotFoundError):
            self._ask(lambda: self._call("delete_object", name), "deleting", name, guard)

    def _require_conditions(self) -> None:
        """Some servers and proxies take the headers and ignore them, so each is tried out."""
        if not self._probed:
            probe = partial(self.write, _PROBE, b"probe\n")
            probe(IfNoneMatch="*")
            if probe(IfNoneMatch="*") or probe(IfMatch=f'"{"0" * 32}"'):
                _refuse(self, "its server ignores If-None-Match or If-Match")
            self._probed = True

    def _read(self, url: str, start: int, end: int | None) -> bytes:
        try:
            return super()._read(url, start, end)
        except OSError as error:
            if _answer(error)[0] == 416:  # The range starts at the object's end.
                return b""
            raise

    def _head(self, name: str) -> dict[str, Any]:
        return self._ask(lambda: self._call("head_object", name), "looking at", name)

    def _call(self, method: str, name: str, **more: Any) -> dict[str, Any]:
        bucket, key = self._split(name)
        return self._client.call_s3(method, Bucket=bucket, Key=key, **more)

    def _split(self, name: str) -> tuple[str, str]:
        bucket, _, key = self._url_of(name).partition("://")[2].partition("/")
        return bucket, key

    def _connect(self, **more: Any) -> Any:
        try:
            import fsspec
            import s3fs
        except ImportError:
            raise self._unreadable('Install "mm-assets[s3]"') from None

        chosen = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        # GCS refuses the checksums that botocore otherwise adds to every write.
        checksums = os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
        config = _CONFIG | {"request_checksum_calculation": checksums} | more
        # Signing a body would hash it once more, and SeaweedFS does not compare that hash.
        config["s3"] = {"payload_signing_enabled": False}
        config |= chosen | ({} if self._patient else _HASTY)
        client = s3fs.S3FileSystem(use_listings_cache=False, config_kwargs=config)
        client.retries = 1
        client.s3.meta.events.register("before-sign.s3", _add_md5, unique_id="mm-assets")
        return _never_closed.setdefault(id(client), client)

    def _time_to_send(self, size: int) -> float:
        """`read_timeout` starts only once a body is sent, which a hung server never lets happen."""
        return (60 if self._patient else 5) + size / _SLOWEST_BYTES_A_SECOND

    def _ask(self, request: Callable[[], T], verb: str, name: str, guard: Guard | None = None) -> T:
        def attempt() -> T:
            if guard:
                guard()
            answer = request()
            self._reached = True
            return answer

        return super()._ask(attempt, verb, name)

    def _pause(self, error: Exception, pauses: Sequence[float], what: str) -> float:
        _, code, headers = _answer(error)
        # s3fs calls a missing bucket a missing file, which would pass for an empty store.
        if code == "NoSuchBucket" and not self._is_source:
            raise StoreError(
                f"The bucket of {self.url} does not exist. Create it, or check the name."
            ) from None
        if not self._patient:
            raise error
        self._reached |= not _is_silence(error)
        if self._reached or self._is_source:
            asked = min(asked_wait(headers) or 0, _LONGEST_PAUSE)
            return max(super()._pause(error, pauses, what), asked)
        # A store's server that has never answered is more likely mistyped than restarting.
        if len(pauses) == len(_FIRST_PAUSES):
            raise error
        return _FIRST_PAUSES[len(pauses)]

    def _may_pass(self, error: Exception) -> bool:
        import botocore.exceptions
        from s3fs.core import S3_RETRYABLE_ERRORS

        status, code, _ = _answer(error)
        broken = isinstance(error, (botocore.exceptions.ConnectionError, *S3_RETRYABLE_ERRORS))
        passing = status in PASSING_STATUSES or code in _PASSING_CODES
        return broken or passing or super()._may_pass(error)

    def _explain(self, error: Exception, what: str) -> str:
        from botocore.exceptions import NoCredentialsError, PartialCredentialsError

        status, code, _ = _answer(error)
        if isinstance(error, NoCredentialsError | PartialCredentialsError):
            return (
                f"There are no credentials for {self.url}. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            )
        if status in (401, 403):
            return (
                f"The server refused {what} ({code}). Check AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and that they may list, read and, for a build, write there."
            )
        if _is_silence(error):
            return (
                f"The server of {self.url} does not answer: {describe(error)}. "
                "Check AWS_ENDPOINT_URL and the network. Finished work is kept."
            )
        return super()._explain(error, what)


def open_bucket(url: str, *, is_source: bool = False) -> Bucket:
    return (S3Bucket if url.startswith(("s3://", "s3a://")) else Bucket)(url, is_source=is_source)


def writable(bucket: Bucket) -> S3Bucket:
    if bucket.read_only:
        raise StoreError(f"{bucket.url} may only be read.")
    if not isinstance(bucket, S3Bucket):
        _refuse(bucket, f"mm-assets has no conditional write for {bucket.protocol}://")
    return bucket


def _refuse(bucket: Bucket, why: str) -> NoReturn:
    raise StoreError(
        f"{bucket.url} can be read but not built in: {why}, so two builds could overwrite each "
        "other. Build in a folder or on an S3 server that has one, and copy the store here."
    ) from None


def _add_md5(request: Any, **_: Any) -> None:
    """Has the server refuse a body that was damaged on its way, which TLS would notice itself."""
    if request.method == "PUT" and request.url.startswith("http:"):
        digest = hashlib.md5(request.data.getvalue(), usedforsecurity=False).digest()
        request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _marks(sha256: str | None) -> dict[str, str]:
    # A repair can have the ETag and the second of the damaged object that it replaces.
    return {"write": uuid.uuid4().hex, **({"sha256": sha256} if sha256 else {})}


def _answer(error: Exception) -> tuple[int | None, str | None, dict[str, str]]:
    """The HTTP status, the S3 code and the headers behind an error of s3fs."""
    response = getattr(error.__cause__ or error, "response", None)
    response = response if isinstance(response, dict) else {}
    http = response.get("ResponseMetadata", {})
    code = response.get("Error", {}).get("Code")
    return http.get("HTTPStatusCode"), code, http.get("HTTPHeaders", {})


def _is_silence(error: Exception) -> bool:
    from botocore.exceptions import ConnectTimeoutError, EndpointConnectionError

    return isinstance(error, EndpointConnectionError | ConnectTimeoutError)
