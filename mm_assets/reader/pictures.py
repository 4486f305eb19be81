"""A sample's pictures, read again from the source and checked against their digests."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from mm_assets.encoders.interface import Step
from mm_assets.encoders.pixels.recipes import apply_steps
from mm_assets.errors import ShardError
from mm_assets.io.digests import digest_bytes
from mm_assets.settings import Settings
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.sources.records import OverlayFacts, ShardFacts
from mm_assets.sources.rows import Row
from mm_assets.sources.source import Source
from mm_assets.store.releases import Provenance
from mm_assets.store.store import Store


class Pictures:
    def __init__(self, store: Store, provenance: Provenance, moved: Mapping[str, str]) -> None:
        """`moved` gives the source and the overlay where they no longer lie as recorded."""
        self._store, self._receipts = store, provenance.shard_receipts
        self._source = Source(Settings(**{**provenance.settings, **moved}), store.files.memo)

    def read(
        self, shard: str, row: int, preprocessing: Mapping[str, Any], indexes: Sequence[int]
    ) -> list[Image.Image]:
        facts, overlay = (
            self._store.receipt(stage, self._receipts[shard][stage]).summary
            for stage in ("source_shards", "graph_overlay")
        )
        rows = self._source.rows(
            ShardFacts(**facts), OverlayFacts(**overlay) if overlay else None, only=[row]
        )
        (found,) = rows
        pictures = []
        for index in indexes:
            picture = recorded_picture(found, preprocessing, index)
            if picture is None:
                raise ShardError(
                    f"{shard}, row {row}: {preprocessing['images'][index]['key']} is not the "
                    "picture that was encoded. Pass the original source to open_cache."
                )
            pictures.append(picture)
        return pictures


def recorded_picture(row: Row, preprocessing: Mapping[str, Any], index: int) -> Image.Image | None:
    """What goes to the image processor, or None if the row no longer has the recorded bytes."""
    image = preprocessing["images"][index]
    data = row.image_bytes(image["key"])
    if data is None or digest_bytes(data) != image["sha256"]:
        return None
    decoded = decode_image(data, preprocessing["decode"])
    return apply_steps(decoded, [Step(*step) for step in image["steps"]])
