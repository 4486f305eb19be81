"""A worked puzzle, and the drawing that the three kinds share."""

import io
from dataclasses import dataclass
from functools import cache

from PIL import Image, ImageDraw, ImageFont

PAPER, INK, WHITE = "#fbfaf6", "#27324a", "#ffffff"
GREEN, RED, AMBER, BLUE = "#2a9d6f", "#e2553f", "#f0a32f", "#4c7fd9"


@dataclass(frozen=True)
class Puzzle:
    question: str
    shown: tuple[bytes, ...]
    steps: tuple[tuple[str, bytes], ...]
    """Each thought, and the picture that follows it."""
    conclusion: str
    answer: str


def encode(image: Image.Image, image_format: str = "PNG") -> bytes:
    buffer = io.BytesIO()
    options = {"compress_level": 1} if image_format == "PNG" else {"quality": 90}
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@cache
def _badge(label: str, fill: str, radius: int) -> Image.Image:
    # Pillow does not antialias shapes, so draw large and shrink.
    scale = 4
    side = 2 * radius * scale
    badge = Image.new("RGBA", (side, side))
    draw = ImageDraw.Draw(badge)
    rim = INK if fill == WHITE else fill
    draw.ellipse((0, 0, side - 1, side - 1), fill, rim, 3 * scale // 2)
    font = ImageFont.load_default(side * 0.55)
    draw.text((side / 2, side / 2), label, INK if fill == WHITE else WHITE, font, "mm")
    return badge.reduce(scale)


def put_badge(
    image: Image.Image, centre: tuple[int, int], label: str, fill: str, radius: int
) -> None:
    badge = _badge(label, fill, radius)
    image.paste(badge, (centre[0] - radius, centre[1] - radius), badge)
