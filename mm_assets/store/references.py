"""What a partition holds of its features: a table of its entries, and references to where they lie.

The table is content, and so receipts and releases name it. The references are kept apart, under the
table's digest, so that entries can move to other segments while every release stays as it is.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

import numpy as np

from mm_assets.store.description import FeatureSet
from mm_assets.store.formats.segments import KEY, FeatureKind, References
from mm_assets.store.formats.tensors import RowType, keep_tensors, map_tensors
from mm_assets.store.receipts import ReferencesRecord
from mm_assets.store.records import Damaged, FileRef, seal
from mm_assets.store.releases import Partition
from mm_assets.store.store import REFERENCES, Store, references_name
from mm_assets.store.upgrade.packs import partition_packs


def references_of(store: Store, partition: Partition, features: FeatureSet) -> References:
    """In any format. It has an entry for each row of `features.table`. Raises `Damaged`."""
    if features.entries is None:
        return partition_packs(store, partition, features)
    entries = partition.files[features.entries]
    references = read_references(store, entries)
    if references.kind.described() != features.outputs:
        raise Damaged(entries.name, "holds another type or shape than its release says")
    return references


def feature_files(store: Store, partition: Partition, features: FeatureSet) -> list[FileRef]:
    """The immutable files that hold its features, beyond `partition.files`. Raises `Damaged`."""
    return store.references(partition.files[features.entries]).files() if features.entries else []


def read_references(store: Store, entries: FileRef) -> References:
    """Mapped, and checked against their digests. Raises `Damaged`."""
    record = store.references(entries)
    try:
        places = map_tensors(store.checked(record.places))
    except (Damaged, FileNotFoundError):
        if store.references(entries) == record:
            raise
        return read_references(store, entries)  # A compaction came between the two reads.
    kind = FeatureKind.of(record.contract, record.outputs)
    return References(kind, record.segments, **map_tensors(store.checked(entries)), **places)


def write_references(store: Store, stage: str, references: References) -> FileRef:
    """Returns the table of entries. References that the same table had before are replaced."""
    kind = references.kind

    def tensor(dtype: str, values: np.ndarray) -> tuple[RowType, list[bytes]]:
        row_type = RowType(dtype, (len(kind.names),))
        return row_type, [values.astype(row_type.numpy).tobytes()]

    content = {
        "checksums": tensor("U32", references.checksums),
        "rows": tensor("U32", references.rows),
        "keys": (KEY, [references.keys.tobytes()]),
    }
    about = {"contract": kind.contract, "outputs": " ".join(kind.names)}
    entries, _ = keep_tensors(store, stage, ".entries.safetensors", content, about)
    where = {
        "offsets": tensor("I64", references.offsets),
        "numbers": tensor("U32", references.numbers),
    }
    # With the table's digest in it, no two records share this file.
    places, _ = keep_tensors(store, stage, ".places.safetensors", where, {"of": entries.sha256})
    record = ReferencesRecord(
        entries=entries,
        places=places,
        contract=kind.contract,
        outputs=kind.described(),
        segments=list(references.segments),
    )
    before = places
    with suppress(Damaged):
        before = store.references(entries).places
    store.files.write(references_name(entries), seal(record))
    if before != places:
        store.files.delete(before.name)
    return entries


def references_records(store: Store, stage: str) -> Iterator[ReferencesRecord]:
    """Those that can be read."""
    for name in store.files.list(f"{REFERENCES}/{stage}"):
        with suppress(Damaged):
            record = store.read_record(ReferencesRecord, name)
            if record.entries.sha256 == PurePosixPath(name).stem:
                yield record
