"""Applying a pixel recipe to a decoded picture. Only the `processor` step needs torch."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from PIL import Image

from mm_assets.models.family import Step


def apply_steps(image: Image.Image, steps: Sequence[Step]) -> Image.Image:
    """The picture that goes to the image processor: all steps up to its own."""
    for step in _before_processor(steps):
        size = (step.width, step.height)
        if step.method == "pillow":
            image = image.resize(size, Image.Resampling.BICUBIC)
        elif step.method == "canvas":
            canvas = Image.new("RGB", size, (step.fill,) * 3)
            canvas.paste(
                image, ((step.width - image.width) // 2, (step.height - image.height) // 2)
            )
            image = canvas
        else:
            raise ValueError(f"{step.method!r} is not a pixel step")
    return image


def final_pixels(image: Image.Image, steps: Sequence[Step]) -> np.ndarray:
    """The picture after every step, as (height, width, 3) uint8."""
    import torch

    pixels = np.array(apply_steps(image, steps))
    for step in steps[len(_before_processor(steps)) :]:
        if step.method != "processor":
            raise ValueError(f"{step.method!r} cannot follow the processor's resize")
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
