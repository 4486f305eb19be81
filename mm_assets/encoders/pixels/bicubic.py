"""Pillow's bicubic resize, byte for byte, on PyTorch's vector kernels.

Pillow resizes one axis at a time, and makes each line as a weighted sum of a few lines. That is an
embedding bag. Its sums are whole numbers of 30 bits, and float32 holds 24, so a bag adds them in
two parts, each exact: the weights' low bits first, and then their high bits.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mm_assets.sources.pictures.decoding import is_huge

_HIGH_BITS, _LOW_BITS = 14, 8
_MOST_SHRINK = 24
"""With over 128 lines in a bag, the sum of the low bits would no longer be exact."""
_SHORTEST_SIDE = 96
_STRIP_PIXELS = 1 << 17
"""Larger strips leave the cache; smaller ones make threads queue for the interpreter lock."""


class _Taps(NamedTuple):
    """A bag for each output line. Line number `size`, past the last, stands for a line of ones."""

    lines: Tensor
    starts: Tensor
    weights: Tensor


def resize(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """What `image.resize(size, BICUBIC)` gives for an RGB picture."""
    width, height = image.size
    if (
        min(width, height, *size) >= _SHORTEST_SIDE
        and not is_huge(image.size)
        and max(width / size[0], height / size[1]) <= _MOST_SHRINK
        and _agrees_with_pillow()
    ):
        return _resize(image, size)
    return image.resize(size, Image.Resampling.BICUBIC)


@cache
def _agrees_with_pillow() -> bool:
    """Pillow is the definition. Its order of passes, or PyTorch's of additions, may change."""
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (131, 157, 3), np.uint8))
    return all(
        _resize(noise, size).tobytes() == noise.resize(size, Image.Resampling.BICUBIC).tobytes()
        for size in [(168, 140), (168, 130), (147, 111), (147, 110), (50, 40)]
    )


def _resize(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    # A pixel is one word, which makes transposing cheap.
    pixels = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint32).reshape(image.height, -1)
    # Pillow 13's own rule for the order of its passes.
    down_first = image.height - size[1] > max(0, 2 * (image.width - size[0]))
    for axis in (0, 1) if down_first else (1, 0):
        target = size[1 - axis]
        if pixels.shape[axis] != target:
            result = np.empty(
                (len(pixels), target) if axis else (target, pixels.shape[1]), np.uint32
            )
            _blend_lines(pixels.swapaxes(0, axis), result.swapaxes(0, axis))
            pixels = result
    return Image.frombytes("RGB", size, pixels.data, "raw", "RGBX")


def _blend_lines(source: np.ndarray, result: np.ndarray) -> None:
    """Resizes along the first axis, in strips that stay in cache."""
    taps, breadth = _taps(len(source), len(result)), source.shape[1]
    strips = math.ceil(breadth * max(len(source), len(result)) / _STRIP_PIXELS)
    step = 16 * math.ceil(breadth / strips / 16)
    for start in range(0, breadth, step):
        strip = np.require(source[:, start : start + step], requirements=["C", "W"])
        table = torch.empty(len(strip) + 1, 4 * strip.shape[1], dtype=torch.float32)
        table[:-1], table[-1] = torch.from_numpy(strip.view(np.uint8)), 1
        sums = torch.embedding_bag(table, taps.lines, taps.starts, per_sample_weights=taps.weights)
        result[:, start : start + step] = (
            sums[0].clamp_(0, 255).numpy().astype(np.uint8).view(np.uint32)
        )


@lru_cache(256)
def _taps(size: int, target: int) -> _Taps:
    lines, whole = _pillow_weights(size, target)
    high, low = np.divmod(whole, 1 << _LOW_BITS)
    unit, fine = 2.0**-_HIGH_BITS, 2.0 ** -(_HIGH_BITS + _LOW_BITS)
    # Beside `large`, float32 has no step finer than `unit`, so these three floor the low sum to
    # that step. The half that they leave makes the final truncation round.
    large = 1.5 * 2**23 * unit
    between = np.tile([(fine - unit) / 2, large, 0.5 - large], (target, 1))
    weights = np.hstack([low * fine, between, high * unit])
    lines = np.hstack([lines, np.full(between.shape, size), lines])
    used = weights != 0
    counts = used.sum(axis=1)
    arrays = (lines[used], counts.cumsum() - counts, weights[used].astype(np.float32))
    return _Taps(*map(torch.from_numpy, arrays))


def _pillow_weights(size: int, target: int) -> tuple[np.ndarray, np.ndarray]:
    """The input lines of each output line, and their weights as whole numbers out of 2**22."""
    scale = size / target
    stretch = max(scale, 1.0)
    centres = (np.arange(target)[:, None] + 0.5) * scale
    first = np.maximum((centres - 2 * stretch + 0.5).astype(np.int64), 0)
    end = np.minimum((centres + 2 * stretch + 0.5).astype(np.int64), size)
    lines = first + np.arange((end - first).max())
    x = np.abs((lines - centres + 0.5) * (1 / stretch))
    cubic = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    cubic[(x >= 2) | (lines >= end)] = 0
    scaled = cubic / cubic.cumsum(axis=1)[:, -1:] * (1 << (_HIGH_BITS + _LOW_BITS))
    return lines, (scaled + np.copysign(0.5, scaled)).astype(np.int64)
