"""A landscape with a piece cut out, and pieces to try in the hole."""

import colorsys
from collections.abc import Iterator
from random import Random

import numpy as np
from PIL import Image

from mm_assets.demo.puzzle import INK, PAPER, WHITE, Puzzle, encode, put_badge

PIECE = 72
GAP = 12
"""Pixels around each option."""

_COLUMNS, _ROWS = 4, 3
_LETTERS = "ABCD"


def jigsaw_puzzles(random: Random) -> Iterator[Puzzle]:
    corners = [(x * PIECE, y * PIECE) for y in range(_ROWS) for x in range(_COLUMNS)]
    while True:
        scene = _paint(random)
        # Several holes in one scene, so that their traces end on the same picture.
        for hole in random.sample(corners, 4):
            wrong = random.sample([corner for corner in corners if corner[1] != hole[1]], 3)
            yield _solve(scene, hole, random.sample([hole, *wrong], len(_LETTERS)))


def _solve(scene: Image.Image, hole: tuple[int, int], options: list[tuple[int, int]]) -> Puzzle:
    def filled(piece: Image.Image) -> bytes:
        image = scene.copy()
        image.paste(piece, hole)
        return encode(image, "JPEG")

    pieces = [scene.crop((x, y, x + PIECE, y + PIECE)) for x, y in options]
    sheet = Image.new("RGB", (len(pieces) * (PIECE + GAP) + GAP, PIECE + 2 * GAP + 28), PAPER)
    for number, (letter, piece) in enumerate(zip(_LETTERS, pieces, strict=True)):
        left = GAP + number * (PIECE + GAP)
        sheet.paste(piece, (left, GAP))
        put_badge(sheet, (left + PIECE // 2, PIECE + GAP + 20), letter, INK, 12)
    right = options.index(hole)
    steps = tuple(
        (f"Try option {_LETTERS[number]} in the hole.", filled(pieces[number]))
        for number in range(right + 1)
    )
    return Puzzle(
        question=f"The piece in row {hole[1] // PIECE + 1}, column {hole[0] // PIECE + 1} of this "
        "picture is missing. Which option fits?",
        shown=(filled(Image.new("RGB", (PIECE, PIECE), WHITE)), encode(sheet, "JPEG")),
        steps=steps,
        conclusion=f"With {_LETTERS[right]} the picture continues across every border.",
        answer=_LETTERS[right],
    )


def _paint(random: Random) -> Image.Image:
    """A low sun over ridges that darken as they come nearer."""
    width, height = _COLUMNS * PIECE, _ROWS * PIECE
    x = np.arange(width, dtype=np.float32)[None, :, None]
    y = np.arange(height, dtype=np.float32)[:, None, None]
    hue = random.uniform(0.4, 0.95)

    def colour(tone: float, lightness: float, saturation: float) -> np.ndarray:
        return 255 * np.array(colorsys.hls_to_rgb(tone, lightness, saturation), np.float32)

    def blend(below: np.ndarray, above: np.ndarray, cover: np.ndarray) -> np.ndarray:
        return below + (above - below) * cover.clip(0, 1)

    pixels = blend(colour(hue, 0.55, 0.55), colour(0.08, 0.8, 0.95), y / (0.5 * height))
    from_sun = np.hypot(x - random.uniform(40, width - 40), y - random.uniform(35, 70))
    pixels = blend(pixels, colour(0.12, 0.92, 1), np.maximum(22 - from_sun, 0.55 - from_sun / 160))
    for ridge in range(5):
        crest = height * (0.42 + 0.115 * ridge) + sum(
            18 / wave * np.sin(x * wave / random.uniform(30, 60) + random.uniform(0, 7))
            for wave in (1, 3, 7)
        )
        pixels = blend(pixels, colour(hue, 0.66 - 0.125 * ridge, 0.35), y - crest)
    return Image.fromarray(pixels.astype(np.uint8))
