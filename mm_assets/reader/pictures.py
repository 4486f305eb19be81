"""A sample's pictures, read again from the source and checked against their digests."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from mm_assets.encoders.interface import Step
from mm_assets.encoders.pixels.recipes import apply_steps
from mm_assets.errors import ShardError
from mm_assets.sources.facts import OverlayFacts, PartitionFacts
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.sources.rows import Row
from mm_assets.sources.source import Source
from mm_assets.store.releases import Provenance, Release
from mm_assets.store.store import Store


class SourcePictures:
    def __init__(
        self,
        store: Store,
        release: Release,
        provenance: Provenance,
        moved: Mapping[str, Mapping[str, str]],
    ) -> None:
        """`moved` gives the places, by dataset, that no longer lie as recorded."""
        self._store, self._provenance = store, provenance
        settings = provenance.as_settings(store.location)
        self._source = Source(settings.model_copy(update=settings.moved(moved)), store.files.memo)
        self._partitions = defaultdict(list)
        for partition in release.partitions:
            self._partitions[partition.shard].append(partition)
        self._facts: dict[str, tuple[PartitionFacts, OverlayFacts | None]] = {}

    def read(
        self, shard: str, row: int, preprocessing: Mapping[str, Any], indexes: Sequence[int]
    ) -> list[Image.Image]:
        if not indexes:
            return []
        key = next(one.key for one in self._partitions[shard] if row < one.first_row + one.rows)
        if key not in self._facts:
            facts, overlay = (
                self._store.receipt(stage, self._provenance.partition_receipts[key][stage]).summary
                for stage in ("source_shards", "graph_overlay")
            )
            self._facts[key] = PartitionFacts(**facts), OverlayFacts(**overlay) if overlay else None
        (found,) = self._source.rows(*self._facts[key], only=[row], all_pictures=False)
        pictures = []
        for index in indexes:
            picture = recorded_picture(found, preprocessing, index)
            if picture is None:
                raise ShardError(
                    f"{shard}, row {row}: {preprocessing['images'][index]['key']} is missing, or "
                    "is not the picture that was encoded."
                )
            pictures.append(picture)
        return pictures


def recorded_picture(row: Row, preprocessing: Mapping[str, Any], index: int) -> Image.Image | None:
    """What goes to the image processor, or None if the row no longer has the recorded bytes."""
    image = preprocessing["images"][index]
    data = row.recorded_bytes(image["key"], image["sha256"])
    if data is None:
        return None
    decoded = decode_image(data, preprocessing["decode"])
    return apply_steps(decoded, [Step(*step) for step in image["steps"]])
