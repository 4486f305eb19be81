"""What the corpus layer hands to the layers above it."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict

Role = Literal["observation", "generated_state"]
RowDoubt = Literal["unreferenced_picture", "stray_marker"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Shard(_Record):
    """A file of the source, as a listing shows it."""

    path: str
    """Relative to the source, with `/`."""
    config: str
    size: int


class ShardFacts(_Record):
    """What a shard holds. Nothing here depends on where the source lies."""

    path: str
    config: str
    sha256: str
    size: int
    rows: int
    columns: dict[str, str]
    """Name and type of each column, as the file spells them."""
    pictures_sha256: str | None = None
    """Covers the picture files that the shard names by path, if it names any."""


class OverlayFacts(_Record):
    """The overlay file that completes a shard."""

    path: str
    """Relative to the overlay."""
    sha256: str
    columns: list[str]
    """The columns that the shard takes from it."""
    pictures_sha256: str | None = None
    """As in `ShardFacts`."""


@dataclass(frozen=True)
class ImageFacts:
    key: str
    role: Role
    sha256: str
    width: int
    height: int
    """Width and height after decoding, so after any EXIF rotation."""
    pixels_sha256: str | None
    """Of the decoded pixels. Only observations have it, for the leak check."""


@dataclass(frozen=True)
class ValidRow:
    sample_id: str
    row: int
    group_id: str
    images_group_id: str
    """The unit of `split_unit = "images"`."""
    question: str
    trace: str
    answer: str
    images: tuple[ImageFacts, ...]
    """In reference order, the question's first."""
    trace_problem_image_columns: tuple[str, ...]
    doubts: tuple[RowDoubt, ...] = ()
    """Counted for the shard, and not stored with the row."""


@dataclass(frozen=True)
class Reject:
    sample_id: str
    shard: str
    row: int
    reason: str
    detail: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Picture:
    index: int
    """Into the row's images."""


@dataclass(frozen=True)
class Trajectory:
    """A row as two turns. No text is empty and no two are adjacent; the answer ends the last."""

    user: tuple[Text | Picture, ...]
    assistant: tuple[Text | Picture, ...]
