"""SHA-256 of values and files, and a memo that spares hashing a file that has not changed."""

import contextlib
import hashlib
import json
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_json(value: Any) -> str:
    return digest_bytes(_canonical(value).encode())


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: Path) -> str:
    """Changes whenever a local file's bytes may have. The change time defeats `cp -p`."""
    status = path.stat()
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def settled_stamp(path: Path) -> str:
    """`stamp`, once the file system's clock has moved on, so that any later write changes it."""
    changed = path.stat().st_ctime_ns
    tick = 2.0 if changed % 1_000_000_000 == 0 else 0.02
    age = time.time() - changed / 1e9
    if -tick < age < tick:
        time.sleep(tick - age)
    return stamp(path)


class Memo:
    """JSON values under JSON keys, in a local folder that may be deleted at any time.

    A key must hold everything that its value depends on. `Memo(None)` remembers nothing. Each value
    is a file and not a database's row, so that NFS can share it and `purge` leaves no byte of it.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def get(self, key: Any) -> Any:
        try:
            seal, value = json.loads(self._read(key))
        except (OSError, ValueError, TypeError):
            return None
        return value if seal == digest_json([key, value]) else None

    def put(self, key: Any, value: Any) -> None:
        if self._folder:
            self._write(key, json.dumps([digest_json([key, value]), value]).encode())

    def remember(self, key: Any, compute: Callable[[], Any]) -> Any:
        value = self.get(key)
        if value is None:
            value = compute()
            self.put(key, value)
        return value

    def vouch(self, path: Path, sha256: str) -> None:
        """Notes the digest of a file that the caller has just written."""
        self.put(["file", os.path.abspath(path), stamp(path)], sha256)

    def file_digest(self, path: Path, *, reread: bool = False) -> str:
        """A local file's SHA-256. `reread` ignores what is remembered, and corrects it."""
        before = settled_stamp(path)
        key = ["file", os.path.abspath(path), before]
        known = None if reread else self.get(key)
        if known is None:
            known = digest_file(path)
            if stamp(path) == before:
                self.put(key, known)
        return str(known)

    def _read(self, key: Any) -> bytes:
        return (self._folder / digest_json(key)).read_bytes() if self._folder else b""

    def _write(self, key: Any, data: bytes) -> None:
        assert self._folder
        # A read-only or full disk costs only the saving.
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            temporary = self._folder / f"{uuid.uuid4().hex}.tmp"
            temporary.write_bytes(data)
            os.replace(temporary, self._folder / digest_json(key))
