"""How many pictures and clips some samples show, and how many of those are distinct."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.pipeline.inputs import PartitionState
from mm_assets.store.formats.digests import SHORT, as_digests, count_distinct
from mm_assets.store.formats.tables import read_table
from mm_assets.store.store import Store


class MediaCounts:
    """Two ranges of a clip, like two sizes of a picture, are distinct."""

    def __init__(self, store: Store) -> None:
        self._store, self._keys = store, {"image": bytearray(), "video": bytearray()}

    def add(self, partition: PartitionState, samples: pa.Table) -> None:
        """Some of the partition's samples, with `feature_keys` and `videos`."""
        keys = pc.list_flatten(samples["feature_keys"])
        if pc.sum(samples["videos"]).as_py():
            requests = read_table(self._store, partition.file("requests"), ["key", "kind"])
            is_clip = pc.is_in(keys, requests.filter(pc.field("kind") == "video")["key"])
            self._keys["video"] += as_digests(keys.filter(is_clip)).tobytes()
            keys = keys.filter(pc.invert(is_clip))
        self._keys["image"] += as_digests(keys).tobytes()

    def summary(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for kind, keys in self._keys.items():
            uses = np.frombuffer(keys, SHORT)
            found |= {f"{kind}_uses": len(uses), f"distinct_{kind}s": count_distinct(uses)}
        return found
