"""Applying a pixel recipe to a decoded picture. Importing this module does not import torch."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from mm_assets.encoders.interface import Size, Step
from mm_assets.sources.pictures.decoding import is_huge, strips


def _pillow_resize(image: Image.Image, size: Size) -> Image.Image:
    return image.resize(size, Image.Resampling.BICUBIC)


def apply_steps(
    image: Image.Image, steps: Sequence[Step], resize: Callable[..., Image.Image] = _pillow_resize
) -> Image.Image:
    """The picture that goes to the image processor, whose own steps come last."""
    for method, width, height, fill in steps:
        if method == "pillow":
            image = resize(image, (width, height))
        elif method == "canvas":
            canvas = Image.new("RGB", (width, height), (fill, fill, fill))
            canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
            image = canvas
        elif not method.startswith("processor"):
            raise ValueError(f"{method!r} is not a pixel step")
    return image


def final_pixels(image: Image.Image, steps: Sequence[Step]) -> np.ndarray:
    """The picture after every step, as (height, width, 3) uint8."""
    import torch

    from mm_assets.encoders.pixels import bicubic

    image = apply_steps(image, steps, bicubic.resize)
    rest = [step for step in steps if step.method == "processor"]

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
