"""Applying a pixel recipe to a decoded picture. Importing this module does not import torch."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from mm_assets.encoders.interface import Step
from mm_assets.sources.pictures.decoding import is_huge, strips

if TYPE_CHECKING:
    import torch

_Resize = Callable[[Image.Image, tuple[int, int]], Image.Image]


def apply_steps(image: Image.Image, steps: Sequence[Step]) -> Image.Image:
    """The picture that goes to the image processor: all steps up to its own, with Pillow alone."""
    return _apply(image, _before_processor(steps), _pillow_resize)


def final_pixels(image: Image.Image, steps: Sequence[Step]) -> np.ndarray:
    """The picture after every step, as (height, width, 3) uint8."""
    import torch

    from mm_assets.encoders.pixels import bicubic

    leading = _before_processor(steps)
    image, rest = _apply(image, leading, bicubic.resize), steps[len(leading) :]
    if wrong := [step.method for step in rest if step.method != "processor"]:
        raise ValueError(f"{wrong[0]!r} cannot follow the processor's resize")

    def resize(pixels: "torch.Tensor", height: int, width: int) -> "torch.Tensor":
        # torchvision's kernel, without the cost of importing it.
        size = (height, width)
        return torch.nn.functional.interpolate(pixels[None], size, mode="bicubic", antialias=True)[
            0
        ]

    return processor_steps(image, rest, resize).permute(1, 2, 0).numpy()


def processor_steps(
    image: Image.Image,
    steps: Sequence[Step],
    resize: "Callable[[torch.Tensor, int, int], torch.Tensor]",
) -> "torch.Tensor":
    """The picture as (3, height, width) uint8, after `resize` to each step's height and width."""
    import torch

    def as_tensor(picture: Image.Image) -> torch.Tensor:
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1)  # Channels last is fast.

    if steps and is_huge(image.size):
        # The kernel resizes across first and rounds, so doing that in strips changes no byte.
        narrow = [resize(as_tensor(s), s.height, steps[0].width) for _, s in strips(image)]
        pixels = torch.cat(narrow, dim=1)
    else:
        pixels = as_tensor(image)
    for step in steps:
        pixels = resize(pixels, step.height, step.width)
    return pixels


def _before_processor(steps: Sequence[Step]) -> list[Step]:
    return list(takewhile(lambda step: not step.method.startswith("processor"), steps))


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
