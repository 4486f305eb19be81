"""JSON records that carry their format version and their own digest."""

import getpass
import json
import os
import socket
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from mm_assets.errors import StoreError
from mm_assets.io.digests import digest_json

FORMAT = 3


class StoreRecord(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


R = TypeVar("R", bound=StoreRecord)


class FileRef(StoreRecord):
    """An immutable file of the store."""

    name: str
    sha256: str
    size: int


class WhoAndWhen(StoreRecord):
    who: str
    when: datetime

    @staticmethod
    def now() -> "WhoAndWhen":
        try:
            user = getpass.getuser()
        except (KeyError, OSError):
            user = str(os.getuid())
        return WhoAndWhen(who=f"{user} on {socket.gethostname()}", when=datetime.now(UTC))


class Damaged(StoreError):
    """A file of the store is missing, or is not what was written."""

    def __init__(self, name: str, fault: str) -> None:
        super().__init__(name, fault)
        self.name = name
        self.fault = fault

    def __str__(self) -> str:
        return f'{self.name} {self.fault}. Run "mm-assets build" again to repair it.'


def require_known_format(version: int, name: str) -> None:
    if version > FORMAT:
        raise StoreError(
            f"{name} is in format {version}, but this mm-assets reads formats up to {FORMAT}. "
            "Upgrade mm-assets."
        )


def seal(record: StoreRecord) -> bytes:
    body = {"format": FORMAT, **record.model_dump(mode="json")}
    return _dump({**body, "seal": digest_json(body)})


def unseal(
    kind: type[R], data: bytes, name: str, upgrade: Callable[[dict[str, Any]], Any] | None = None
) -> R:
    """Raises `Damaged` if any byte differs from what `seal` wrote."""
    try:
        whole = json.loads(data)
        body = {key: value for key, value in whole.items() if key != "seal"}
        intact = whole["seal"] == digest_json(body) and data == _dump(whole)
    except (ValueError, KeyError, AttributeError):
        intact = False
    if not intact:
        raise Damaged(name, "does not match its own digest")
    require_known_format(body["format"], name)
    try:
        return kind.model_validate(upgrade(body) if upgrade else body)
    except (ValidationError, KeyError):
        raise Damaged(name, "holds another kind of record") from None


def _dump(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode() + b"\n"
