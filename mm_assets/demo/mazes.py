"""Mazes with one way through, which is drawn a stretch at a time."""

from collections.abc import Iterator
from itertools import count, pairwise
from random import Random

from PIL import Image, ImageDraw

from mm_assets.demo.puzzle import AMBER, GREEN, INK, PAPER, RED, Puzzle, encode, put_badge

Cell = tuple[int, int]

CELL = 32
"""Pixels from wall to wall. The margin is half of it."""

_MOVES = {(0, -1): "up", (0, 1): "down", (-1, 0): "left", (1, 0): "right"}


def maze_puzzles(random: Random) -> Iterator[Puzzle]:
    for number in count():
        columns, rows = random.randint(5, 9), random.randint(4, 7)
        routes = _carve(columns, rows, random)
        walls = _draw_walls(columns, rows, routes)
        route = routes[columns - 1, rows - 1]
        stretches = random.randint(2, 4)
        yield _solve(walls, route, stretches)
        if number % 8 == 0:
            # A second trace for the same question: one group, with pictures in common.
            yield _solve(walls, route, stretches - 1)


def _carve(columns: int, rows: int, random: Random) -> dict[Cell, list[Cell]]:
    """The route from the top left to every cell, by a random depth-first walk."""
    routes = {(0, 0): [(0, 0)]}
    stack = [(0, 0)]
    while stack:
        x, y = stack[-1]
        around = ((x + dx, y + dy) for dx, dy in _MOVES)
        fresh = [c for c in around if 0 <= c[0] < columns and 0 <= c[1] < rows and c not in routes]
        if fresh:
            stack.append(random.choice(fresh))
            routes[stack[-1]] = list(stack)
        else:
            stack.pop()
    return routes


def _solve(walls: Image.Image, route: list[Cell], stretches: int) -> Puzzle:
    moves = [_MOVES[b[0] - a[0], b[1] - a[1]] for a, b in pairwise(route)]
    stops = [len(moves) * number // stretches for number in range(stretches + 1)]
    steps = tuple(
        (
            f"Go {', '.join(moves[begin:end])}, to row {route[end][1] + 1}, "
            f"column {route[end][0] + 1}.",
            _with_route(walls, route, end),
        )
        for begin, end in pairwise(stops)
    )
    return Puzzle(
        question="Which moves lead through the maze, from the green start to the red goal?",
        shown=(_with_route(walls, route, 0),),
        steps=steps,
        conclusion=f"That is the goal, after {len(moves)} moves.",
        answer=", ".join(moves),
    )


def _centre(cell: Cell) -> tuple[int, int]:
    return (cell[0] + 1) * CELL, (cell[1] + 1) * CELL


def _join(image: Image.Image, a: Cell, b: Cell, reach: int, colour: str) -> None:
    (left, top), (right, bottom) = sorted((_centre(a), _centre(b)))
    box = (left - reach, top - reach, right + reach - 1, bottom + reach - 1)
    ImageDraw.Draw(image).rectangle(box, colour)


def _draw_walls(columns: int, rows: int, routes: dict[Cell, list[Cell]]) -> Image.Image:
    image = Image.new("RGB", _centre((columns, rows)), PAPER)
    _join(image, (0, 0), (columns - 1, rows - 1), CELL // 2 + 2, INK)
    for route in routes.values():
        if len(route) > 1:
            _join(image, route[-2], route[-1], CELL // 2 - 2, PAPER)
    return image


def _with_route(walls: Image.Image, route: list[Cell], moves: int) -> bytes:
    image = walls.copy()
    for a, b in pairwise(route[: moves + 1]):
        _join(image, a, b, 3, AMBER)
    put_badge(image, _centre(route[0]), "S", GREEN, 11)
    put_badge(image, _centre(route[-1]), "G", RED, 11)
    return encode(image)
