"""What is compared to tell whether two clips are near-copies."""

import struct

import numpy as np
from PIL import Image

_BLOCKS = 8


def sketch_of(first: np.ndarray, seconds: float) -> str:
    """In hex: the whole file's length, then the mean grey of each block of its first frame."""
    means = Image.fromarray(first).resize((_BLOCKS, _BLOCKS), Image.Resampling.BOX).convert("L")
    return (struct.pack("<f", seconds) + means.tobytes()).hex()
