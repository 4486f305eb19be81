"""Tells a store from a folder of someone's own files."""

import json
import re
from contextlib import suppress
from typing import Any

from mm_assets.errors import StoreError
from mm_assets.store.files.interface import Files
from mm_assets.store.records import FORMAT, Damaged, require_known_format

MARKER = "store.json"
WHOLE = "whole"
"""The state of a finished export. Until then, its state is the key of what is being written."""

_RECEIPT = re.compile(r"receipts/\w+/[0-9a-f]{64}\.json")
# What a new volume, a file manager or Git puts in a folder that its owner thinks of as empty.
_OF_THE_SYSTEM = (
    r"(lost\+found|\.snapshots?|\.zfs|\.Trash(es|-\d+)|\.fseventsd|\.Spotlight-V100)(/.*)?"
    r"|(.*/)?(\.DS_Store|\._.*|\.nfs\w+)|Thumbs\.db|desktop\.ini|\.(git)?keep|\.gitignore"
    r"|\.ipynb_checkpoints/"
)
# What `plan`, `ui`, the demo and Dagster itself write before a first build has marked the store.
_BEFORE_A_BUILD = (
    r"scratch/((memo|drafts|locks|reports)/|memo/([0-9a-f]{64}|[0-9a-f]{32}\.tmp|survey)"
    r"|drafts/[0-9a-f]{32}(/.*)?|locks/(build|build-holder|lease|probe)|ui-\d+\.log)?"
    r"|dagster/(dagster\.yaml|(history|schedules|storage|logs|\.\w+)/.*)?"
    r"|demo/((source|overlay|model)/.*)?"
)
_NOTHING_YET = re.compile(f"{_OF_THE_SYSTEM}|{_BEFORE_A_BUILD}", re.DOTALL)
_NOTHING_AT_ALL = re.compile(rf"{_OF_THE_SYSTEM}|scratch/(drafts/([0-9a-f]{{32}})?|locks/probe)?")
_EXPORT = re.compile(rb'\{"format": \d+, "export": "(whole|[0-9a-f]{64})"\}\n')


class NotAStore(StoreError):
    """The place holds someone's own files."""


class MarkerDamaged(Damaged):
    """The folder has a store's receipts, but no valid marker."""

    def __str__(self) -> str:
        return (
            f'{self.name} {self.fault}. Run "mm-assets build" to repair it, or write the line '
            f"{marker_bytes().decode().strip()} into that file of the store."
        )


def marker_bytes(version: int = FORMAT) -> bytes:
    return json.dumps({"format": version}).encode() + b"\n"


def export_marker(state: str) -> bytes:
    return json.dumps({"format": FORMAT, "export": state}).encode() + b"\n"


def export_state(data: bytes | None) -> str | None:
    """None unless this is the marker of an export."""
    return found[1].decode() if (found := _EXPORT.fullmatch(data or b"")) else None


def is_empty(files: Files) -> bool:
    """But for what is left by a kill during the writing of a marker."""
    return all(map(_NOTHING_AT_ALL.fullmatch, files.walk()))


def is_marked(data: bytes | None, location: str) -> bool:
    """Refuses a newer format, whose marker may say more."""
    marker = _parsed(data)
    if not isinstance(marker, dict) or type(version := marker.get("format")) is not int:
        return False
    require_known_format(version, f"{location}/{MARKER}")
    return version > 0 and (len(marker) == 1 or export_state(data) is not None)


def marker_damage(files: Files, data: bytes | None, location: str) -> MarkerDamaged | None:
    """For a place with no valid marker: None if a store may be made there. Refuses any other."""
    stranger = next((name for name in files.walk() if not _is_leftover(name, files)), None)
    if stranger is None:
        return None
    # Damage flips a marker, cuts it short, or puts another of the store's files in its place.
    own = data and len(data) > len(marker_bytes()) and b'"seal"' not in data and _parsed(data)
    if not own and any(map(_RECEIPT.fullmatch, files.walk("receipts"))):
        return MarkerDamaged(MARKER, "is missing" if data is None else "is not what a build writes")
    found = f"a {MARKER} that is not ours" if data is not None else f"{stranger} and no {MARKER}"
    raise NotAStore(
        f"{location} is not a store: it holds {found}. Nothing was written there. Give --store "
        "a store, or a new or empty folder."
    )


def _is_leftover(name: str, files: Files) -> bool:
    # The demo leaves `scratch` too, which tells its folder from a user's of the same name.
    ours = not name.startswith("demo/") or (files.local_folder / "scratch/drafts").is_dir()
    return ours and _NOTHING_YET.fullmatch(name) is not None


def _parsed(data: bytes | None) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(data or b"")
    return None
