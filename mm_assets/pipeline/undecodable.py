"""Clips whose chosen frames turn out not to decode, after their rows were accepted.

Validation reads a clip's packets, and decoding waits until the frames are chosen and needed. When
it fails then, the request is noted. The notes are an input of `tokenized_rows`, so the build goes
round again, and that stage rejects the rows. A lost note costs only another try.
"""

from collections.abc import Iterable, Set
from contextlib import suppress

import pyarrow.compute as pc

from mm_assets.conversation import Media, Request
from mm_assets.errors import RowRejected, ShardError
from mm_assets.io.digests import digest_json
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.store.formats.tables import read_table
from mm_assets.store.records import Damaged, StoreRecord, seal
from mm_assets.store.store import Store

NOTES = "scratch/undecodable"


class ClipsRejected(ShardError):
    """A partition's samples are out of date, since some of their clips do not decode."""


class _Note(StoreRecord):
    reason: str
    detail: str


def note(store: Store, request: Request, why: RowRejected) -> None:
    store.files.write(_name(request), seal(_Note(reason=why.reason, detail=why.detail)))


def notes_of(store: Store, clips: Set[str]) -> list[str]:
    """The names of the notes on the clips with these digests."""
    names = store.files.walk(NOTES) if clips else ()
    return [name for name in names if name.removeprefix(f"{NOTES}/")[:64] in clips]


class Undecodable:
    """The notes that bear on one partition's clips, as they are now."""

    def __init__(self, store: Store, partition: PartitionState) -> None:
        self._store = store
        has_clips = partition.receipts["validated_rows"].summary.get("videos")
        names = set(store.files.walk(NOTES) if has_clips else ())
        if names:
            media = pc.list_flatten(read_table(store, partition.file("rows"), ["media"])[0])
            own = {f"{NOTES}/{sha256}" for sha256 in pc.struct_field(media, "sha256").to_pylist()}
            names = {name for name in names if name.partition(".")[0] in own}
        self._names = names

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


def has_new_notes(store: Store, partition: PartitionState) -> bool:
    """Since its samples were made."""
    known = partition.receipts["tokenized_rows"].spec.inputs.get("undecodable")
    return Undecodable(store, partition).inputs.get("undecodable") != known


def _name(request: Request) -> str:
    return f"{NOTES}/{request.input_digest}.{request.key}.json"
