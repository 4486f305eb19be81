"""Formats 1 and 2 gave each partition a *pack* for each output. A pack is a segment as it lies.

An entry's outputs must come from one pass through the model, so packs are taken in the sets in
which they were written.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

import numpy as np

from mm_assets.io.digests import digest_bytes, digest_file
from mm_assets.store.description import FeatureSet
from mm_assets.store.formats.segments import SEGMENT_BYTES, FeatureKind, References, index_of
from mm_assets.store.formats.tensors import HEADER_BYTES, parse_header
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.releases import Partition
from mm_assets.store.store import RECEIPTS, Store

UNFINISHED = "scratch/checkpoints"
"""Where a build that was killed left packs."""
UNFINISHED_NAME = re.compile(rf"{UNFINISHED}/[0-9a-f]{{64}}/[0-9a-f]{{32}}\.safetensors")


def open_pack(store: Store, file: FileRef) -> References | None:
    """None if it has gone, or cannot be parsed as a pack."""
    read = partial(store.files.read, file.name)
    try:
        metadata, extents = parse_header(read(0, HEADER_BYTES))
        output = metadata["output"]
        data = extents[output if output == "codes" else f"dto.{output}"]
        keys, starts, checksums = (
            part.view(read(part.start, part.stop - part.start), part.start)
            for part in (extents["keys"], extents["offsets"], extents["checksums"])
        )
        columns = starts[:, None], checksums[:, None]
        return index_of(file, metadata["contract"], {output: data}, keys, *columns)
    except (FileNotFoundError, ValueError, KeyError):
        return None


def partition_packs(store: Store, partition: Partition, features: FeatureSet) -> References:
    packs: list[References] = []
    for name, described in features.outputs.items():
        pack = open_pack(store, file := partition.files[name])
        if pack is None or pack.kind.described() != {name: described}:
            store.checked(file)
            raise Damaged(file.name, "holds another type or shape than its release says")
        if packs and _subject(pack) != _subject(packs[0]):
            for one in (*packs[0].segments, file):
                store.checked(one)
            raise Damaged(file.name, "holds other entries than the partition's other outputs")
        packs.append(pack)
    return _side_by_side(packs)


def unfinished_packs(store: Store) -> list[FileRef]:
    """They have no digest. So they pass for damaged, and their entries are checked and moved."""
    listed = store.files.list(UNFINISHED).items()
    return [
        FileRef(name=n, sha256="", size=e.size) for n, e in listed if UNFINISHED_NAME.fullmatch(n)
    ]


def pack_sets(store: Store, stage: str, files: Sequence[FileRef]) -> Iterator[References]:
    """Those of each receipt. Then, of the other packs, those that have the same entries."""
    unnamed = {file.name: file for file in files}
    for named in _packs_of_receipts(store, stage) if files else ():
        for file in named:
            unnamed.pop(file.name, None)
        yield from _sets(store, named)
    yield from _sets(store, list(unnamed.values()))


def named_packs(store: Store, stage: str) -> set[FileRef]:
    """The packs that must stay where they are, since receipts and releases name them."""
    return {file for named in _packs_of_receipts(store, stage) for file in named}


def mend_pack(store: Store, file: FileRef, indexes: Iterable[References]) -> None:
    """Puts entries that were computed again in a damaged pack, if that gives it its old bytes."""
    if (pack := open_pack(store, file)) is None:
        return
    filled = np.flatnonzero(pack.filled()).tolist()
    hit = {pack.keys[entry].tobytes(): entry for entry in filled if not pack.read(store, entry)}
    patches = {
        pack.offsets.item(hit[key]): outputs[pack.kind.names[0]]
        for index in indexes
        if index.kind.contract == pack.kind.contract and pack.kind.names[0] in index.kind.outputs
        for entry, key in enumerate(index.key_list())
        if key in hit and (outputs := index.read(store, entry))
    }
    if not patches or not all(0 <= offset < file.size for offset in patches):
        return
    with store.temporary() as path:
        with path.open("wb") as draft:
            for start in range(0, file.size, SEGMENT_BYTES):
                draft.write(store.files.read(file.name, start, SEGMENT_BYTES))
            for offset, data in patches.items():
                draft.seek(offset)
                draft.write(data)
        if digest_file(path) == file.sha256:
            store.files.adopt(file.name, path, file.sha256)


def _packs_of_receipts(store: Store, stage: str) -> Iterator[list[FileRef]]:
    for name in store.files.list(f"{RECEIPTS}/{stage}"):
        with suppress(Damaged):
            receipt = store.receipt(stage, PurePosixPath(name).stem)
            if receipt.spec.version == 1:
                yield list(receipt.outputs.values())


def _sets(store: Store, files: Sequence[FileRef]) -> Iterator[References]:
    alike = defaultdict(list)
    for file in files:
        if (pack := open_pack(store, file)) is not None:
            alike[PurePosixPath(file.name).parent, _subject(pack)].append(pack)
    for packs in alike.values():
        # Where an output comes twice, nothing tells which packs are of one pass.
        certain = len({pack.kind.names[0] for pack in packs}) == len(packs)
        yield from [_side_by_side(packs)] if certain else packs


def _subject(pack: References) -> tuple[str, str]:
    return pack.kind.contract, digest_bytes(pack.keys.tobytes() + pack.filled().tobytes())


def _side_by_side(packs: Sequence[References]) -> References:
    packs = sorted(packs, key=lambda pack: pack.kind.names)
    outputs = {name: row_type for pack in packs for name, row_type in pack.kind.outputs.items()}
    return References(
        FeatureKind(packs[0].kind.contract, outputs),
        [pack.segments[0] for pack in packs],
        packs[0].keys,
        rows=np.hstack([pack.rows for pack in packs]),
        checksums=np.hstack([pack.checksums for pack in packs]),
        numbers=np.tile(np.arange(len(packs)), (len(packs[0]), 1)),
        offsets=np.hstack([pack.offsets for pack in packs]),
    )
