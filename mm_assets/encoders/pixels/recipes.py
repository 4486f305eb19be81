"""Applying a pixel recipe to a decoded picture. Importing this module does not import torch."""

from collections.abc import Callable, Sequence
from itertools import takewhile

import numpy as np
from PIL import Image

from mm_assets.encoders.interface import Step

_Resize = Callable[[Image.Image, tuple[int, int]], Image.Image]


def apply_steps(image: Image.Image, steps: Sequence[Step]) -> Image.Image:
    """The picture that goes to the image processor: all steps up to its own, with Pillow alone."""
    return _apply(image, _before_processor(steps), _pillow_resize)


def final_pixels(image: Image.Image, steps: Sequence[Step]) -> np.ndarray:
    """The picture after every step, as (height, width, 3) uint8."""
    import torch

    from mm_assets.encoders.pixels import bicubic

    leading = _before_processor(steps)
    pixels = np.array(_apply(image, leading, bicubic.resize))
    for step in steps[len(leading) :]:
        if step.method != "processor":
            raise ValueError(f"{step.method!r} cannot follow the processor's resize")
        # torchvision's kernel, without the cost of importing it. Channels last is its fast layout.
        resized = torch.nn.functional.interpolate(
            torch.from_numpy(pixels)[None].permute(0, 3, 1, 2),
            (step.height, step.width),
            mode="bicubic",
            antialias=True,
        )
        pixels = resized[0].permute(1, 2, 0).numpy()
    return pixels


def _before_processor(steps: Sequence[Step]) -> list[Step]:
    return list(takewhile(lambda step: step.method != "processor", steps))


def _apply(image: Image.Image, steps: Sequence[Step], resize: _Resize) -> Image.Image:
    for method, width, height, fill in steps:
        if method == "pillow":
            image = resize(image, (width, height))
        elif method == "canvas":
            canvas = Image.new("RGB", (width, height), (fill, fill, fill))
            canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
            image = canvas
        else:
            raise ValueError(f"{method!r} is not a pixel step")
    return image


def _pillow_resize(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.BICUBIC)
