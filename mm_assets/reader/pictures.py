"""A sample's pictures and clips, read again from the source and checked against their digests."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from mm_assets.encoders.interface import Step
from mm_assets.encoders.pixels.recipes import apply_steps
from mm_assets.errors import RowRejected, ShardError, WorkerError
from mm_assets.sources.facts import OverlayFacts, PartitionFacts
from mm_assets.sources.kinds import kind_named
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

    def pictures(self, item: Mapping[str, Any], indexes: Sequence[int]) -> list[Image.Image]:
        if not indexes:
            return []
        row, preprocessing, pictures = self._row(**item["source"]), item["preprocessing"], []
        for index in indexes:
            if (picture := recorded_picture(row, preprocessing, index)) is None:
                raise _changed(item, preprocessing["images"][index], "picture")
            pictures.append(picture)
        return pictures

    def clip(self, item: Mapping[str, Any], index: int) -> np.ndarray:
        clip = item["preprocessing"]["videos"][index]
        width, height = clip["sizes"]["decoded"]
        # Stacking would hold each frame twice, and one of 4K has 25 MB.
        whole = np.empty((len(clip["frames"]), height, width, 3), np.uint8)
        for place, frame in zip(whole, self.frames(item, index), strict=True):
            place[:] = frame
        return whole

    def frames(self, item: Mapping[str, Any], index: int) -> Iterator[np.ndarray]:
        """The chosen ones of a clip, one at a time."""
        row, clip = self._row(**item["source"]), item["preprocessing"]["videos"][index]
        if (file := row.open_recorded(clip["key"], clip["sha256"])) is None:
            raise _changed(item, clip, "clip")
        try:
            with kind_named("video").load(file, clip["parameters"]) as frames:
                yield from frames
        except RowRejected as why:  # The bytes are right, so the decoder differs.
            raise WorkerError(
                f"{_place(item, clip)} was decoded by the build, and here {why.detail}. "
                "Install the version of av that the release's provenance names."
            ) from None

    def _row(self, shard: str, row: int) -> Row:
        key = next(one.key for one in self._partitions[shard] if row < one.first_row + one.rows)
        if key not in self._facts:
            facts, overlay = (
                self._store.receipt(stage, self._provenance.partition_receipts[key][stage]).summary
                for stage in ("source_shards", "graph_overlay")
            )
            self._facts[key] = PartitionFacts(**facts), OverlayFacts(**overlay) if overlay else None
        (found,) = self._source.rows(*self._facts[key], only=[row], all_pictures=False)
        return found


def _place(item: Mapping[str, Any], media: Mapping[str, Any]) -> str:
    return "{shard}, row {row}: {key}".format(**item["source"], key=media["key"])


def _changed(item: Mapping[str, Any], media: Mapping[str, Any], what: str) -> ShardError:
    return ShardError(f"{_place(item, media)} is missing, or is not the {what} that was encoded.")


def recorded_picture(row: Row, preprocessing: Mapping[str, Any], index: int) -> Image.Image | None:
    """What goes to the image processor, or None if the row no longer has the recorded bytes."""
    image = preprocessing["images"][index]
    data = row.recorded_bytes(image["key"], image["sha256"])
    if data is None:
        return None
    decoded = decode_image(data, preprocessing["decode"])
    return apply_steps(decoded, [Step(*step) for step in image["steps"]])
