"""Pillow's options belong to the whole process, so ours hold only while a picture is decoded."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageFile, PngImagePlugin

MOST_PIXELS = 2_000_000_000  # the upper bound of the setting `max_image_pixels`

_OURS = (
    (Image, "MAX_IMAGE_PIXELS", MOST_PIXELS),
    (PngImagePlugin, "MAX_TEXT_CHUNK", 64 * 2**20),
    (ImageFile, "LOAD_TRUNCATED_IMAGES", False),
)
# malloc keeps freed blocks of up to 32 MiB for the thread that had them, so with Pillow's 16 each
# thread would hold on to its last huge picture.
_BLOCK_BYTES = 64 * 2**20

_lock, _users, _theirs = threading.Lock(), set[object](), dict[str, object]()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextmanager
def pillow_options() -> Iterator[None]:
    """The last thread to leave puts back what the program had set."""
    with _lock:
        _users.add(user := object())
        for module, name, value in _OURS:  # Each time, since a library may have changed one.
            if getattr(module, name) != value:
                _theirs[name] = getattr(module, name)
                setattr(module, name, value)
        if Image.core.get_block_size() < _BLOCK_BYTES:
            _theirs["block"] = Image.core.get_block_size()
            Image.core.set_block_size(_BLOCK_BYTES)
    try:
        yield
    finally:
        with _lock:
            _users.remove(user)
            if not _users:
                for module, name, _ in _OURS:
                    setattr(module, name, _theirs.pop(name, getattr(module, name)))
                Image.core.set_block_size(_theirs.pop("block", Image.core.get_block_size()))
