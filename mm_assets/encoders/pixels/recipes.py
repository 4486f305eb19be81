"""Applying a pixel recipe to a decoded picture. Importing this module does not import torch."""

from collections.abc import Callable, Sequence
from itertools import takewhile

import numpy as np
from PIL import Image

from mm_assets.encoders.interface import Step
from mm_assets.sources.pictures.decoding import is_huge, strips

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

    def resize(pixels: torch.Tensor, height: int, width: int) -> torch.Tensor:
        # torchvision's kernel, without the cost of importing it.
        size = (height, width)
        return torch.nn.functional.interpolate(pixels, size, mode="bicubic", antialias=True)

    def as_tensor(picture: Image.Image) -> torch.Tensor:
        # (1, 3, height, width), with the channels last in memory, which is fast.
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None]

    if rest and is_huge(image.size):
        # The kernel resizes across first and rounds, so doing that in strips changes no byte.
        narrow = [resize(as_tensor(s), s.height, rest[0].width) for _, s in strips(image)]
        pixels = torch.cat(narrow, dim=2)
    else:
        pixels = as_tensor(image)
    for step in rest:
        pixels = resize(pixels, step.height, step.width)
    return pixels[0].permute(1, 2, 0).numpy()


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
