"""What is compared to tell whether two pictures are near-copies."""

import hashlib

import numpy as np
from PIL import Image

from mm_assets.sources.pictures.decoding import strips

_SIDE, _BLOCKS = 64, 16


def pixels_digest(image: Image.Image) -> str:
    digest = hashlib.sha256(f"{image.width}x{image.height}\0".encode())
    for _, strip in strips(image):
        digest.update(strip.tobytes())
    return digest.hexdigest()


def thumbnail_of(image: Image.Image) -> np.ndarray:
    """By Lanczos: under a box filter, thin lines fall into other pixels at another size."""
    return np.asarray(image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.LANCZOS, None, 4))


def looks_of(thumbnail: np.ndarray) -> str:
    """In hex: a perceptual hash of 8 bytes, then the mean of each of 256 blocks."""
    import imagehash

    step = _SIDE // _BLOCKS
    means = thumbnail.reshape(_BLOCKS, step, _BLOCKS, step).sum((1, 3)) // step**2
    return f"{imagehash.phash(Image.fromarray(thumbnail))}{means.astype(np.uint8).tobytes().hex()}"
