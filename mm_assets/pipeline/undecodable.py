"""Clips whose chosen frames turn out not to decode, after their rows were accepted.

Validation reads a clip's packets, and decoding waits until the frames are chosen and needed. When
it fails then, the request is noted. The notes are an input of `tokenized_rows`, so the build goes
round again, and that stage rejects the rows. A lost note costs only another try.
"""

from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from typing import TYPE_CHECKING

import pyarrow.compute as pc

from mm_assets.conversation import Media, Request
from mm_assets.errors import RowRejected, ShardError
from mm_assets.io.digests import digest_json
from mm_assets.store.formats.tables import read_table
from mm_assets.store.records import Damaged, StoreRecord, seal
from mm_assets.store.store import Store

if TYPE_CHECKING:
    from mm_assets.pipeline.inputs import PartitionState

NOTES = "scratch/undecodable"


class ClipsRejected(ShardError):
    """A partition's samples are out of date, since some of their clips do not decode."""


class _Note(StoreRecord):
    reason: str
    detail: str


def note(store: Store, request: Request, why: RowRejected) -> None:
    store.files.write(_name(request), seal(_Note(reason=why.reason, detail=why.detail)))


def all_notes(store: Store) -> list[str]:
    return list(store.files.walk(NOTES))


def notes_of(notes: Iterable[str], clips: Set[str]) -> list[str]:
    """Those that are on the clips with these digests."""
    return [name for name in notes if name.removeprefix(f"{NOTES}/")[:64] in clips]


class Undecodable:
    """Those of `notes` that bear on one partition's clips."""

    def __init__(
        self, store: Store, partition: "PartitionState", notes: Callable[[], list[str]]
    ) -> None:
        self._store, self._names = store, set[str]()
        if partition.receipts["validated_rows"].summary.get("videos") and (names := notes()):
            media = pc.list_flatten(read_table(store, partition.file("rows"), ["media"])[0])
            self._names.update(notes_of(names, set(pc.struct_field(media, "sha256").to_pylist())))

    @property
    def inputs(self) -> dict[str, str]:
        """What they add to the key of `tokenized_rows`."""
        return {"undecodable": digest_json(sorted(self._names))} if self._names else {}

    def check(self, media: Iterable[Media], requests: Iterable[Request]) -> None:
        """Raises `RowRejected`."""
        for one, request in zip(media, requests, strict=True) if self._names else ():
            if (name := _name(request)) in self._names:
                found = _Note(reason="undecodable_video", detail="its frames do not decode")
                with suppress(Damaged):
                    found = self._store.read_record(_Note, name)
                raise RowRejected(found.reason, f"{one.key}: {found.detail}")


def has_new_notes(store: Store, partition: "PartitionState") -> bool:
    """Since its samples were made."""
    known = partition.receipts["tokenized_rows"].spec.inputs.get("undecodable")
    now = Undecodable(store, partition, lambda: all_notes(store))
    return now.inputs.get("undecodable") != known


def _name(request: Request) -> str:
    return f"{NOTES}/{request.input_digest}.{request.key}.json"
