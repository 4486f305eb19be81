"""What is compared to tell whether two pictures are near-copies."""

import hashlib

import numpy as np
from PIL import Image

from mm_assets.sources.pictures.decoding import strips

MOST_LEVELS = 20
"""By which two copies' grey thumbnails differ anywhere."""
_SIDE, _BLOCKS = 64, 16
_YCC = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
_EDGE_LEVELS, _COLOUR_LEVELS, _NOISE_TIMES = 16, 8, 6


def pixels_digest(image: Image.Image) -> str:
    digest = hashlib.sha256(f"{image.width}x{image.height}\0".encode())
    for _, strip in strips(image):
        digest.update(strip.tobytes())
    return digest.hexdigest()


def thumbnail_of(image: Image.Image) -> np.ndarray:
    """By Lanczos: under a box filter, thin lines fall into other pixels at another size."""
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.LANCZOS, None, 4))


def copy_gap(one: np.ndarray, other: np.ndarray) -> float | None:
    """The largest difference in grey, or None if two thumbnails are not of copies.

    Grey misses a line or a node that changed colour, but saving as JPEG smears colours as much. It
    does so at every edge, though, and an edit leaves most edges alone. So the colours may differ by
    more where the typical edge does.
    """
    gaps = (one.astype(np.float32) - other) @ _YCC.T
    if (largest := float(np.abs(gaps[..., 0]).max())) > MOST_LEVELS:
        return None
    grey = (one / 2 + other / 2) @ _YCC[0]
    edges = np.abs(np.diff(grey, axis=0))[:, 1:] + np.abs(np.diff(grey, axis=1))[1:] > _EDGE_LEVELS
    noise = np.median(np.abs(gaps[1:, 1:][edges]).sum(1)) if edges.any() else 0
    if np.linalg.norm(tint := np.median(gaps[..., 1:], (0, 1))) > MOST_LEVELS:
        return None
    colours = np.linalg.norm(gaps[..., 1:] - tint, axis=2)
    return largest if colours.max() <= _COLOUR_LEVELS + _NOISE_TIMES * noise else None


def sketch_of(thumbnail: np.ndarray) -> str:
    """In hex: a perceptual hash of 8 bytes, then the mean of each of 256 blocks."""
    import imagehash

    step, grey = _SIDE // _BLOCKS, Image.fromarray(thumbnail).convert("L")
    means = np.asarray(grey).reshape(_BLOCKS, step, _BLOCKS, step).sum((1, 3)) // step**2
    return f"{imagehash.phash(grey)}{means.astype(np.uint8).tobytes().hex()}"
