"""A clip that is a list or a folder of pictures."""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from PIL import Image

from mm_assets.conversation import Media
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.clips.files import FrameList, digest_of
from mm_assets.sources.clips.limits import MOST_PIXELS, require_within
from mm_assets.sources.pictures import decoding, kind
from mm_assets.sources.pictures.files import LARGEST_PICTURE

_REASONS = {"undecodable_image": "undecodable_video", "image_too_large": "video_too_large"}


def checked(file: FrameList, settings: Settings) -> tuple[np.ndarray, str, str]:
    """The first frame, a digest of all the frames' pixels, and the clip's `frame_ids`."""
    digest, ids = hashlib.sha256(), []
    for number in range(len(file.frames)):
        with _frame(file, number) as frame:
            facts = kind.describe(frame, Media(""), settings)
            require_within(facts.width * facts.height, MOST_PIXELS, "pixels")
            ids += [digest_of(frame), str(facts.pixels_sha256)]
        digest.update(ids[-1].encode())
    (first,) = pictures(file, [0], settings.decode)
    return first, digest.hexdigest(), " ".join(ids)


def pictures(file: FrameList, numbers: Sequence[int], mode: str) -> Generator[np.ndarray]:
    """Each has the size of the clip's first frame."""

    def decoded(number: int) -> Image.Image:
        with _frame(file, number) as frame:
            return decoding.decode_image(frame.read(), mode)

    first = decoded(0)
    for number in numbers:
        yield np.array((decoded(number) if number else first).resize(first.size))


@contextmanager
def _frame(file: FrameList, number: int) -> Iterator[BinaryIO]:
    frame = file.frames[number]
    try:
        require_within(frame.seek(0, 2), LARGEST_PICTURE, "bytes")
        frame.seek(0)
        yield frame
    except RowRejected as rejected:
        reason = _REASONS.get(rejected.reason, rejected.reason)
        raise RowRejected(reason, f"frame {number}: {rejected.detail}") from None
