"""Requests to an S3 server, conditional writes among them."""

import contextlib
import math
import os
import time
import uuid
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from mm_assets.errors import StoreError
from mm_assets.io.bucket import Bucket, Guard, as_state
from mm_assets.io.digests import digest_bytes
from mm_assets.io.folder import FileState
from mm_assets.io.retries import describe, s3_answer
from mm_assets.threads import map_ahead

PART_BYTES = 32 << 20
_MOST_PARTS, _PARTS_AT_ONCE = 10_000, 4
_PROBE = "scratch/locks/probe"
_FIRST_PAUSES = (0.2, 0.6, None)
_SILENT = ("EndpointConnectionError", "ConnectTimeoutError")
_NO_KEYS = ("NoCredentialsError", "PartialCredentialsError")
# `retrying` is the one layer that repeats a request. The pool is large so that the lease's
# heartbeat never queues behind uploads.
_CONFIG = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 128, "read_timeout": 60}
# One stalled heartbeat must end in time for the next, or it would outlast the lease.
_HASTY = {"connect_timeout": 5, "read_timeout": 5}


class S3Bucket(Bucket):
    _reached = False
    _probed = False

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        if length == 0:
            self.marked_state(name)
            return b""
        last = "" if length is None else start + length - 1
        span = {"Range": f"bytes={start}-{last}"} if start or length else {}

        def request() -> bytes:
            try:
                return self._get(name, **span)["Body"]
            except OSError as error:
                if s3_answer(error)[0] == 416:
                    return b""
                raise

        return self._ask(request, "reading", name)

    def read_with_age(self, name: str) -> tuple[bytes, float | None]:
        found = self._ask(lambda: self._get(name), "reading", name)
        now = found["ResponseMetadata"]["HTTPHeaders"].get("date")
        age = (parsedate_to_datetime(now) - found["LastModified"]).total_seconds() if now else None
        return found["Body"], age

    def marked_state(self, name: str) -> FileState:
        head = self._ask(lambda: self._call("head_object", name), "looking at", name)
        marks = {key.lower(): value for key, value in head["Metadata"].items()}
        written = head["LastModified"].timestamp()
        stamp = f"{head['ETag']}:{written}:{marks.get('write')}"
        return FileState(head["ContentLength"], stamp, written, marks.get("sha256"))

    def list(self, folder: str) -> dict[str, FileState]:
        """Not by `find`, so that a failure repeats one page and not all before it."""
        bucket, root = self._split("")
        prefix = root + f"{folder.strip('/')}/".lstrip("/")
        query = {"Bucket": bucket, "Prefix": prefix}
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

    def write(self, name: str, data: bytes, guard: Guard | None = None) -> None:
        self._ask(lambda: self._put(name, data, guard), "writing", name)

    def upload(self, name: str, path: Path, sha256: str | None, guard: Guard | None = None) -> None:
        """A large file goes in parts, each of which is retried alone."""

        def ask(method: str, guarded: bool = False, **more: Any) -> dict[str, Any]:
            def request() -> dict[str, Any]:
                if guard and guarded:
                    guard()
                return self._call(method, name, **more)

            return self._ask(request, "writing", name)

        def send(number: int) -> dict[str, Any]:
            with path.open("rb") as file:
                file.seek((number - 1) * step)
                sent = ask("upload_part", **upload, PartNumber=number, Body=file.read(step))
            return {"PartNumber": number, "ETag": sent["ETag"]}

        size, marks = path.stat().st_size, _marks(sha256)
        if size <= (step := max(PART_BYTES, math.ceil(size / _MOST_PARTS))):
            ask("put_object", True, Body=path.read_bytes(), Metadata=marks)
            return
        upload = {"UploadId": ask("create_multipart_upload", True, Metadata=marks)["UploadId"]}
        try:
            numbers = range(1, math.ceil(size / step) + 1)
            parts = {"Parts": list(map_ahead(send, numbers, _PARTS_AT_ONCE, _PARTS_AT_ONCE))}
            try:
                ask("complete_multipart_upload", True, **upload, MultipartUpload=parts)
            except (FileNotFoundError, StoreError):
                # An attempt may have landed and lost its answer.
                if not self._was_written(name, marks):
                    raise
        except Exception as error:
            with contextlib.suppress(Exception):
                self._call("abort_multipart_upload", name, **upload)
            if isinstance(error, FileNotFoundError):
                raise StoreError(f"The server of {self.url} lost the upload of {name}.") from None
            raise

    def _was_written(self, name: str, marks: dict[str, str]) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self.marked_state(name).stamp.endswith(marks["write"])
        return False

    def swap(
        self, name: str, expected: bytes | None, data: bytes, guard: Guard | None = None
    ) -> bool:
        self._require_conditions()
        sent = False

        def look() -> dict[str, Any]:
            try:
                return self._get(name)
            except FileNotFoundError:
                return {"Body": None}

        def request() -> bool:
            nonlocal sent
            condition = {"IfNoneMatch": "*"}
            if expected is not None:
                found = look()
                if found["Body"] != expected:
                    return sent and found["Body"] == data
                condition = {"IfMatch": found["ETag"]}
            sent = True
            # What stands in the way may be this very write, which landed and lost its answer.
            return self._put(name, data, guard, **condition) or look()["Body"] == data

        return self._ask(request, "writing", name)

    def delete(self, name: str, guard: Guard | None = None) -> None:
        def request() -> None:
            if guard:
                guard()
            with contextlib.suppress(FileNotFoundError):
                self._call("delete_object", name)

        self._ask(request, "deleting", name)

    def _require_conditions(self) -> None:
        """Some servers and proxies take the headers and ignore them, so each is tried out."""

        def obeyed() -> bool:
            self._put(_PROBE, b"probe\n", IfNoneMatch="*")
            return not (
                self._put(_PROBE, b"probe\n", IfNoneMatch="*")
                or self._put(_PROBE, b"probe\n", IfMatch=f'"{"0" * 32}"')
            )

        if not self._probed and not self._ask(obeyed, "writing", _PROBE):
            self.refuse("its server ignores If-None-Match or If-Match on a write")
        self._probed = True

    def _get(self, name: str, **more: str) -> dict[str, Any]:
        from fsspec.asyn import sync

        bucket, key = self._split(name)
        client = self._client

        async def get() -> dict[str, Any]:
            answer = await client._call_s3("get_object", Bucket=bucket, Key=key, **more)
            with contextlib.closing(answer["Body"]) as body:
                return {**answer, "Body": await body.read()}

        return sync(client.loop, get)

    def _put(self, name: str, data: bytes, guard: Guard | None = None, **condition: str) -> bool:
        """False if the condition does not hold."""
        if guard:
            guard()
        marks = _marks(digest_bytes(data))
        try:
            self._call("put_object", name, Body=data, Metadata=marks, **condition)
        except OSError as error:
            status, code = s3_answer(error)
            if condition and (status == 412 or code == "NoSuchKey"):
                return False
            if condition and status == 501:
                self.refuse("its server does not implement If-None-Match or If-Match on a write")
            if code == "ConditionalRequestConflict":
                raise ConnectionError("another write to it is under way") from None
            raise
        return True

    def _call(self, method: str, name: str, **more: Any) -> dict[str, Any]:
        bucket, key = self._split(name)
        return self._client.call_s3(method, Bucket=bucket, Key=key, **more)

    def _split(self, name: str) -> tuple[str, str]:
        bucket, _, key = self._url_of(name).partition("://")[2].partition("/")
        return bucket, key

    def _connect(self) -> Any:
        import fsspec
        import s3fs

        chosen = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        # GCS refuses the checksums that botocore otherwise adds to every write.
        checksums = os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
        config = _CONFIG | {"request_checksum_calculation": checksums}
        config |= chosen | ({} if self._patient else _HASTY)
        client = s3fs.S3FileSystem(use_listings_cache=False, config_kwargs=config)
        client.retries = 1
        return client

    def _reach(self) -> None:
        for pause in () if self._reached else _FIRST_PAUSES:
            try:
                self._call("head_object", _PROBE)
                break
            except Exception as error:
                # Any answer will do: the request that follows meets the same fault, and names it.
                if type(error).__name__ not in _SILENT:
                    break
                if pause is None:
                    raise
                time.sleep(pause)
        self._reached = True

    def _explain(self, error: Exception, what: str) -> str:
        status, code = s3_answer(error)
        if code == "NoSuchBucket":
            return f"The bucket of {self.url} does not exist. Create it, or check the name."
        if type(error).__name__ in _NO_KEYS:
            return (
                f"There are no credentials for {self.url}. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            )
        if status in (401, 403):
            return (
                f"The server refused {what} ({code}). Check AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and that they may list, read and, for a build, write there."
            )
        if type(error).__name__ in _SILENT:
            return (
                f"The server of {self.url} does not answer: {describe(error)}. "
                "Check AWS_ENDPOINT_URL and the network. Finished work is kept."
            )
        return super()._explain(error, what)


def _marks(sha256: str | None) -> dict[str, str]:
    # A repair can have the ETag and the second of the damaged object that it replaces.
    return {"write": uuid.uuid4().hex, **({"sha256": sha256} if sha256 else {})}


def open_bucket(url: str, *, is_source: bool = False) -> Bucket:
    return (S3Bucket if url.startswith(("s3://", "s3a://")) else Bucket)(url, is_source=is_source)
