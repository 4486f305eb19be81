"""Mazes with one way through, and two ways to work one out in pictures."""

import io
import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from random import Random

from PIL import Image, ImageDraw

Cell = tuple[int, int]

CELL = 32
"""Pixels from wall to wall. The margin is half of it."""
MOST_STEPS = 19
PAPER, INK, GREEN, RED, AMBER = "#fbfaf6", "#27324a", "#2a9d6f", "#e2553f", "#f0a32f"

_MOVES = {(0, -1): "up", (0, 1): "down", (-1, 0): "left", (1, 0): "right"}


@dataclass(frozen=True)
class Puzzle:
    question: str
    picture: bytes
    steps: list[tuple[str, bytes]]
    """Each thought, and the picture that follows it."""
    conclusion: str
    answer: str


class Maze:
    def __init__(self, random: Random) -> None:
        """Carved by a random depth-first walk from the top left. The goal is the bottom right."""
        columns, rows = random.randint(5, 9), random.randint(4, 7)
        self._goal = columns - 1, rows - 1
        self._routes: dict[Cell, list[Cell]] = {(0, 0): [(0, 0)]}
        self._walls = Image.new("RGB", _centre((columns, rows)), PAPER)
        _join(self._walls, (0, 0), self._goal, CELL // 2 + 2, INK)
        stack = [(0, 0)]
        while stack:
            around = ((stack[-1][0] + dx, stack[-1][1] + dy) for dx, dy in _MOVES)
            inside = (cell for cell in around if 0 <= cell[0] < columns and 0 <= cell[1] < rows)
            if fresh := [cell for cell in inside if cell not in self._routes]:
                stack.append(random.choice(fresh))
                self._routes[stack[-1]] = list(stack)
                _join(self._walls, stack[-2], stack[-1], CELL // 2 - 2, PAPER)
            else:
                stack.pop()

    def walked(self, stretches: int) -> Puzzle:
        """The way through is drawn a stretch at a time."""
        route, steps = self._routes[self._goal], []
        moves = [_MOVES[b[0] - a[0], b[1] - a[1]] for a, b in pairwise(route)]
        for begin, end in pairwise(len(moves) * n // stretches for n in range(stretches + 1)):
            place = f"row {route[end][1] + 1}, column {route[end][0] + 1}"
            thought = f"Go {', '.join(moves[begin:end])}, to {place}."
            steps.append((thought, self._picture(route[: end + 1])))
        question = "Which moves lead through the maze, from the green start to the red goal?"
        conclusion = f"That is the goal, after {len(moves)} moves."
        return Puzzle(question, self._picture([]), steps, conclusion, ", ".join(moves))

    def searched(self) -> Puzzle:
        """A breadth-first search is drawn as it spreads."""
        distance, steps = len(self._routes[self._goal]) - 1, []
        stride = max(2, math.ceil(distance / MOST_STEPS))
        for moves in (*range(stride, distance, stride), distance):
            reached = [cell for cell, route in self._routes.items() if len(route) - 1 <= moves]
            thought = f"Within {moves} moves, the search reaches {len(reached)} cells."
            steps.append((thought, self._picture(reached)))
        question = "How many moves are on the shortest path from the green start to the red goal?"
        conclusion = "The search reaches cells in order of distance, and has come to the goal."
        return Puzzle(question, self._picture([]), steps, conclusion, str(distance))

    def _picture(self, reached: Iterable[Cell]) -> bytes:
        image, buffer = self._walls.copy(), io.BytesIO()
        for cell in set(reached) - {(0, 0)}:
            _join(image, self._routes[cell][-2], cell, 3, AMBER)
        for cell, colour in (((0, 0), GREEN), (self._goal, RED)):
            _join(image, cell, cell, 10, colour)
        image.save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()


def _centre(cell: Cell) -> tuple[int, int]:
    return (cell[0] + 1) * CELL, (cell[1] + 1) * CELL


def _join(image: Image.Image, a: Cell, b: Cell, reach: int, colour: str) -> None:
    (left, top), (right, bottom) = sorted((_centre(a), _centre(b)))
    box = (left - reach, top - reach, right + reach - 1, bottom + reach - 1)
    ImageDraw.Draw(image).rectangle(box, colour)
