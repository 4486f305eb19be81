"""Shortest paths by breadth-first search, with a picture for each node that is expanded."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations, pairwise
from random import Random
from string import ascii_uppercase

from PIL import Image, ImageDraw

from mm_assets.demo.puzzle import AMBER, BLUE, GREEN, PAPER, RED, WHITE, Puzzle, encode, put_badge

Edge = tuple[str, str]

_SIZE = (256, 256)
_LATTICE = [
    (32 + 64 * column + 32 * (row % 2), 28 + 50 * row)
    for row in range(5)
    for column in range(4 - row % 2)
]
NODES = dict(zip(ascii_uppercase, _LATTICE, strict=False))
"""Eighteen, so that a trace never needs more than the overlay's 19 pictures."""


def graph_puzzles(random: Random) -> Iterator[Puzzle]:
    while True:
        edges = _connected_edges(random)
        start, goal = random.sample(list(NODES), 2)
        if (start, goal) not in edges and (goal, start) not in edges:
            yield _solve(edges, start, goal)


def _connected_edges(random: Random) -> list[Edge]:
    near = [(a, b) for a, b in combinations(NODES, 2) if math.dist(NODES[a], NODES[b]) < 70]
    random.shuffle(near)
    component = {node: node for node in NODES}
    edges = []
    for a, b in near:
        kept, merged = component[a], component[b]
        if kept != merged or random.random() < 0.25:
            edges.append((a, b))
            component = {node: kept if c == merged else c for node, c in component.items()}
    return edges


def _solve(edges: list[Edge], start: str, goal: str) -> Puzzle:
    lines = _draw_edges(edges, [])
    colours = {start: GREEN, goal: RED}
    shown = _with_nodes(lines, colours)
    paths = {start: [start]}
    queue = deque([start])
    steps = []
    while goal not in paths:
        node = queue.popleft()
        neighbours = (a if b == node else b for a, b in edges if node in (a, b))
        new = sorted(other for other in neighbours if other not in paths)
        paths |= {other: [*paths[node], other] for other in new}
        queue.extend(new)
        colours |= dict.fromkeys(new, AMBER) | {node: BLUE, start: GREEN, goal: RED}
        found = f"Its new neighbours join it: {', '.join(new)}." if new else "It has none new."
        steps.append((f"Take node {node} from the queue. {found}", _with_nodes(lines, colours)))
    path = paths[goal]
    picture = _with_nodes(
        _draw_edges(edges, pairwise(path)), dict.fromkeys(path, GREEN) | {goal: RED}
    )
    steps.append((f"We reached {goal}, along {' - '.join(path)}.", picture))
    return Puzzle(
        question=f"How many edges are on the shortest path from node {start} to node {goal}?",
        shown=(shown,),
        steps=tuple(steps),
        conclusion="Breadth-first search reaches nodes in order of distance, so none is shorter.",
        answer=str(len(path) - 1),
    )


def _draw_edges(edges: Iterable[Edge], marked: Iterable[Edge]) -> Image.Image:
    scale = 2
    image = Image.new("RGB", (_SIZE[0] * scale, _SIZE[1] * scale), PAPER)
    draw = ImageDraw.Draw(image)
    for group, colour, width in ((edges, "#8d96a8", 3), (marked, GREEN, 6)):
        for edge in group:
            draw.line(
                [scale * value for node in edge for value in NODES[node]], colour, width * scale
            )
    return image.reduce(scale)


def _with_nodes(lines: Image.Image, colours: Mapping[str, str]) -> bytes:
    image = lines.copy()
    for node, centre in NODES.items():
        put_badge(image, centre, node, colours.get(node, WHITE), 14)
    return encode(image, "JPEG")
