"""Formats 1 and 2 gave each partition a *pack* for each output. A pack is a segment as it lies.

An entry's outputs must come from one pass through the model, so packs are taken in the sets in
which they were written.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress
from pathlib import PurePosixPath

import numpy as np

from mm_assets.io.digests import digest_bytes
from mm_assets.store.description import FeatureSet
from mm_assets.store.formats.segments import KEY, FeatureKind, References, index_of
from mm_assets.store.formats.tables import table_from_bytes
from mm_assets.store.formats.tensors import HEADER_BYTES, RowType, TensorWriter, parse_header
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.releases import Partition
from mm_assets.store.store import DATA, RECEIPTS, Store

UNFINISHED = "scratch/checkpoints"
"""Where a build that was killed left packs."""
UNFINISHED_NAME = re.compile(rf"{UNFINISHED}/[0-9a-f]{{64}}/[0-9a-f]{{32}}\.safetensors")


def open_pack(store: Store, file: FileRef) -> References | None:
    """None if it has gone, or cannot be parsed as a pack."""
    read = partial(store.files.read, file.name)
    try:
        metadata, extents = parse_header(read(0, HEADER_BYTES))
        output = metadata["output"]
        data = extents[_tensor_name(output)]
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
    for receipt in _receipts(store, stage) if files else ():
        for file in receipt.outputs.values():
            unnamed.pop(file.name, None)
        packs = [pack for file in receipt.outputs.values() if (pack := open_pack(store, file))]
        if len(set(map(_subject, packs))) > 1:  # The keys are then taken from a sound one.
            packs.sort(key=lambda pack: not store.files.holds(pack.segments[0]))
        if packs:
            yield _side_by_side([pack for pack in packs if len(pack) == len(packs[0])])
    alike = defaultdict(list)
    for file in unnamed.values():
        if pack := open_pack(store, file):
            alike[PurePosixPath(file.name).parent, _subject(pack)].append(pack)
    for packs in alike.values():
        # Where an output comes twice, nothing tells which packs are of one pass.
        certain = len({pack.kind.names[0] for pack in packs}) == len(packs)
        yield from [_side_by_side(packs)] if certain else packs


def named_packs(store: Store, stage: str) -> dict[FileRef, Receipt]:
    """The packs that must stay where they are, since receipts and releases name them."""
    return {file: one for one in _receipts(store, stage) for file in one.outputs.values()}


def mend_pack(store: Store, file: FileRef, receipt: Receipt, indexes: Iterable[References]) -> None:
    """Writes a damaged pack again from the store's entries, if they give it its old bytes."""
    inputs, keys, own = receipt.spec.inputs, _keys(store, receipt), open_pack(store, file)
    output = next(name for name, one in receipt.outputs.items() if one == file)
    places: dict[bytes, list[tuple[References, int]]] = {key: [] for key in keys}
    kind = None
    for index in chain([own] if own else [], indexes):
        if index.kind.contract in inputs.values() and output in index.kind.outputs:
            kind = index.kind  # The last, since the pack's own header may be what is damaged.
            for entry, key in enumerate(index.key_list()):
                places.get(key, []).append((index, entry))
    if kind is None:
        return
    holes = set(compress(own.key_list(), ~own.filled())) if own and "unneeded" in inputs else ()
    name, row_type = _tensor_name(output), kind.outputs[output]
    tensors = {name: row_type, "offsets": RowType("I64"), "checksums": RowType("I64"), "keys": KEY}
    metadata = {"mm_assets_format": "1", "contract": kind.contract, "output": output}
    with store.temporary() as path, TensorWriter(path, tensors, metadata) as pack:
        pack.append("offsets", rows := 0)
        for key in keys:
            found = (index.read(store, entry) for index, entry in places[key] if key not in holes)
            data = next((outputs[output] for outputs in found if outputs), b"")
            pack.append(name, data)
            pack.append("offsets", rows := rows + len(data) // row_type.size)
            pack.append("checksums", kind.checksum(output, key, data))
            pack.append("keys", key)
        pack.finish()
        if pack.sha256 == file.sha256:
            store.files.adopt(file.name, path, file.sha256)


def _tensor_name(output: str) -> str:
    return output if output == "codes" else f"dto.{output}"


def _receipts(store: Store, stage: str) -> Iterator[Receipt]:
    for name in store.files.list(f"{RECEIPTS}/{stage}"):
        with suppress(Damaged):
            if (receipt := store.receipt(stage, PurePosixPath(name).stem)).spec.version == 1:
                yield receipt


def _keys(store: Store, receipt: Receipt) -> list[bytes]:
    """Of its packs, from the table that they were made for. None of them if that is lost."""
    inputs = receipt.spec.inputs
    table, column = ("images", "key") if "images" in inputs else ("samples", "content_key")
    data = store.read(f"{DATA}/tokenized_rows/{inputs[table]}.parquet") or b""
    if digest_bytes(data) != inputs[table]:
        return []
    return list(map(bytes.fromhex, table_from_bytes(data, [column])[0].to_pylist()))


def _subject(pack: References) -> tuple[str, str]:
    return pack.kind.contract, digest_bytes(pack.keys.tobytes() + pack.filled().tobytes())


def _side_by_side(packs: Sequence[References]) -> References:
    """With the contract and the keys of the first."""
    first, packs = packs[0], sorted(packs, key=lambda pack: pack.kind.names)
    outputs = {name: row_type for pack in packs for name, row_type in pack.kind.outputs.items()}
    return References(
        FeatureKind(first.kind.contract, outputs),
        [pack.segments[0] for pack in packs],
        first.keys,
        rows=np.hstack([pack.rows for pack in packs]),
        checksums=np.hstack([pack.checksums for pack in packs]),
        numbers=np.tile(np.arange(len(packs)), (len(first), 1)),
        offsets=np.hstack([pack.offsets for pack in packs]),
    )
