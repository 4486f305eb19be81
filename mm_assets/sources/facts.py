"""What is known of a source's files. Nothing here depends on where the source lies."""

from pydantic import BaseModel

from mm_assets.settings.datasets import DATASET
from mm_assets.sources.identity import prefix_of
from mm_assets.store.upgrade.sources import FIRST_LAYOUT


class Shard(BaseModel, frozen=True):
    """A file of the source, as a listing shows it."""

    path: str
    """Relative to the source, with `/`, after the dataset's prefix."""
    config: str
    size: int
    dataset: str = DATASET

    @property
    def own_path(self) -> str:
        return self.path.removeprefix(prefix_of(self.dataset))


class PartitionFacts(Shard, frozen=True):
    """A range of a shard's rows. The defaults are those of a receipt in format 1."""

    sha256: str
    """Of the file; or, where the shard is cut, of these rows, so that an edit spares the rest."""
    first_row: int = 0
    rows: int
    columns: dict[str, str]
    """Name and type of each column, as the file spells them."""
    layout: str | None = FIRST_LAYOUT
    """None for a file with no rows."""
    picture_root: str | None = None
    """What its paths count from: a folder of the source, or `image_root`. None without paths."""
    pictures_sha256: str | None = None
    """Covers the picture files that these rows name by path, if they name any."""
    description_sha256: str | None = None
    """Of the shard's entry in LLaMA-Factory's `dataset_info.json`, if it has one."""

    @property
    def digests(self) -> tuple[str, int, str | None]:
        return self.sha256, self.first_row, self.pictures_sha256


class OverlayFacts(BaseModel, frozen=True):
    """The overlay file that completes a shard."""

    path: str
    """Relative to the overlay."""
    sha256: str
    columns: list[str]
    """The columns that the shard takes from it."""
    pictures_sha256: str | None = None
    """As in `PartitionFacts`."""
