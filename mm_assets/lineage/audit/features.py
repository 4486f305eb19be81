"""Checks that a partition's references lead to the features that its tokens call for."""

from collections.abc import Callable

import numpy as np

from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.store.description import FeatureSet
from mm_assets.store.formats.digests import WHOLE, as_digests, only_of, places_in
from mm_assets.store.formats.segments import References
from mm_assets.store.records import Damaged
from mm_assets.store.references import references_of
from mm_assets.store.releases import Partition
from mm_assets.store.store import Store, references_name
from mm_assets.store.upgrade.audits import own_index


def check_features(
    evidence: Evidence,
    partition: Partition,
    features: FeatureSet,
    left_out: Callable[[], np.ndarray],
) -> None:
    """Raises `Damaged`. `left_out` gives the sorted ids of the samples that may have holes."""
    store, found = evidence.store, references_of(evidence.store, partition, features)
    table = partition.files[features.entries or found.kind.names[0]]

    def require(holds: object, fault: str, name: str = table.name) -> None:
        if not holds:
            raise Damaged(name, f"{fault} ({features.contract} of {partition.key})")

    contract = evidence.provenance.contracts[features.contract].fingerprint
    require(found.kind.contract == contract, "was not made under the release's contract")
    columns = [features.key_column, features.rows_column]
    keys, rows = evidence.table(partition.files[features.table], columns).columns
    require(
        found.keys.tobytes() == as_digests(keys, WHOLE).tobytes(),
        "has other entries than the partition, or has them in another order",
    )
    fitting = found.rows > 0 if features.ragged else found.rows == rows.to_numpy()[:, None]
    right = np.asarray(fitting.all(axis=1))
    if len(holes := np.flatnonzero(~found.filled())):
        uses = features.key_column if features.table == "samples" else "feature_keys"
        ids, used = evidence.table(partition.files["samples"], ["sample_id", uses]).columns
        spare = only_of(used, places_in(as_digests(ids), left_out()) >= 0)
        right[holes] |= rows.to_numpy()[holes] == 0  # A prompt with no reply has no scores.
        right[holes] |= [found.keys[hole].tobytes() in spare for hole in holes]
    require(right.all(), "gives entries other numbers of rows than their tokens call for")
    filled = found.take(np.flatnonzero(found.filled()))
    if features.entries:
        fault = "points to other bytes than those of its entries"
        require(_is_as_segments_say(store, filled), fault, references_name(table))
    # The digests have covered every byte, so a few entries show what the checksums are tied to.
    for entry in {0, len(filled) // 2, len(filled) - 1} if len(filled) else ():
        fault = "has checksums that are not those of its contract and entries"
        require(filled.read(store, entry), fault, filled.segment_of(entry).name)


def _is_as_segments_say(store: Store, references: References) -> bool:
    """Whether each segment's own index has the same key, rows and checksum at each offset."""
    for number, segment in enumerate(references.segments):
        index = own_index(store, segment)
        for column, output in enumerate(references.kind.names):
            if not len(ours := np.flatnonzero(references.numbers[:, column] == number)):
                continue
            if not index or index.kind.outputs.get(output) != references.kind.outputs[output]:
                return False
            there = index.kind.names.index(output)
            theirs = index.offsets[:, there].searchsorted(references.offsets[ours, column], "right")
            if not np.array_equal(index.keys[theirs - 1], references.keys[ours]) or any(
                (getattr(index, n)[theirs - 1, there] != getattr(references, n)[ours, column]).any()
                for n in ("offsets", "rows", "checksums")
            ):
                return False
    return True
