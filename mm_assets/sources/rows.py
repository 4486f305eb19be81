"""A row on its way from a file to validation or to the encoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Unusable:
    """Stands in for a value that cannot be used, and rejects a row that needs it."""

    reason: str
    detail: str


@dataclass(frozen=True)
class RawRow:
    """A row as a file format gives it, under canonical keys. A null is left out."""

    number: int
    texts: Mapping[str, str | Unusable] = field(default_factory=dict)
    images: Mapping[str, bytes | str | Unusable] = field(default_factory=dict)
    """A `str` is a path, as typed."""
    fault: Unusable | None = None
    """Set when the row as a whole could not be read."""


@dataclass(frozen=True)
class Outline:
    """What a file format tells of a file before any row is wanted."""

    rows: int
    columns: dict[str, str]
    pictures: list[str]
    """The distinct paths in its image cells that may be opened, as typed."""


ImageCell = bytes | Callable[[], bytes] | Unusable


@dataclass(frozen=True)
class Row:
    number: int
    texts: Mapping[str, str | Unusable]
    images: Mapping[str, ImageCell]
    fault: Unusable | None

    def image_fault(self, key: str) -> Unusable | None:
        """Why the row has no bytes for `key`. Opens no file."""
        cell = self.images.get(key.casefold())
        if isinstance(cell, Unusable):
            return cell
        return None if cell else Unusable("missing_image", "the column is absent, null or empty")

    def has_image(self, key: str) -> bool:
        """Whether the cell holds or names a picture, usable or not. Opens no file."""
        fault = self.image_fault(key)
        return fault is None or fault.reason != "missing_image"

    def image_bytes(self, key: str) -> bytes | None:
        """Any thread may call this, also after the stream has ended. Raises `ShardError`."""
        cell = self.images.get(key.casefold())
        if not cell or isinstance(cell, Unusable):
            return None
        return cell if isinstance(cell, bytes) else cell()
