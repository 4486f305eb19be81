"""The kinds of media. Outside a kind, media are files with digests, and requests for features."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, BinaryIO, Protocol

from mm_assets.conversation import Media, Request
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings


class MediaKind(Protocol):
    """It is given an open file, so that it need never hold a long one whole. Threads share it."""

    def describe(self, file: BinaryIO, media: Media, settings: Settings) -> Media:
        """`media` with its size and all else that decoding shows. Raises `RowRejected`."""

    def load(self, file: BinaryIO, parameters: Mapping[str, Any]) -> AbstractContextManager[Any]:
        """What an encoder prepares, for a request with these parameters."""


KINDS = {"image": "mm_assets.sources.pictures.kind", "video": "mm_assets.sources.clips.kind"}
"""By name, so that a plan imports no decoder."""


def kind_named(name: str) -> MediaKind:
    kind: MediaKind = resolve_name(KINDS[name])
    return kind


@dataclass(frozen=True)
class MediaJob:
    """A request, with the means to get its input."""

    request: Request
    load: Callable[[], AbstractContextManager[Any]]
    """It is called once, on any thread."""
    place: str
    """For a message."""
    on_reject: Callable[[RowRejected], None] | None = None
    """Told if the input does not decode after all. The job is then left out, and others go on."""
