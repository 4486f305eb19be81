"""Each puzzle is solved again from its pixels, and compared with what the trace says."""

import io
import math
import re
from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageColor

from mm_assets.demo.corpus import GRAPHS, JIGSAWS, MAZES, write_corpus
from mm_assets.demo.graphs import NODES
from mm_assets.demo.jigsaws import GAP, PIECE
from mm_assets.demo.mazes import CELL
from mm_assets.demo.puzzle import AMBER, BLUE, GREEN, INK, PAPER, RED

TRACE = "Text Reasoning Trace"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


def read(folder):
    return [row for path in sorted(folder.iterdir()) for row in pq.read_table(path).to_pylist()]


def references(text):
    return re.findall(r"<image_start>\[(\w+)\]<image_end>", text)


def pixels(row, key):
    return np.asarray(Image.open(io.BytesIO(row[key]["bytes"])), dtype=np.int16)


def shows(image, x, y, colour):
    return np.abs(image[y, x] - ImageColor.getrgb(colour)).max() < 40


def fault(row):
    keys = references(row[TRACE])
    if not row["Final Answer"]:
        return "no answer"
    if not keys or len(set(keys)) < len(keys):
        return "twice" if keys else "no reference"
    if any(row[key] is None for key in keys):
        return "no image"
    try:
        pixels(row, "problem_image_1")
    except OSError:
        return "truncated"
    return None


@pytest.fixture(scope="module")
def rows(corpus):
    return {
        GRAPHS: read(corpus.overlay / "data"),
        MAZES: read(corpus.source / MAZES),
        JIGSAWS: read(corpus.source / JIGSAWS),
    }


def sound(rows):
    return [row for row in rows if fault(row) is None]


def test_a_few_rows_of_each_config_are_broken_in_different_ways(rows):
    assert sum(map(len, rows.values())) == 300
    faults = {config: list(filter(None, map(fault, some))) for config, some in rows.items()}
    assert faults == {
        GRAPHS: ["twice"],
        MAZES: ["no answer", "truncated"],
        JIGSAWS: ["no image", "no reference"],
    }


def test_graph_rows_need_the_overlay_and_agree_with_it(corpus, rows):
    short = read(corpus.source / GRAPHS)
    assert all(a.items() < b.items() for a, b in zip(short, rows[GRAPHS], strict=True))
    assert "reasoning_image_10" not in short[0]
    assert sum("reasoning_image_10" in references(row[TRACE]) for row in short) >= 10


def test_pictures_repeat_but_no_question_picture_crosses_questions(rows):
    everything = [row for some in rows.values() for row in some]
    pictures = Counter(c["bytes"] for r in everything for c in r.values() if isinstance(c, dict))
    assert pictures.total() - len(pictures) > 50
    asked = {(row["problem_image_1"]["bytes"], row["Question"]) for row in everything}
    assert len(asked) == len(dict(asked)) < len(everything)


def test_graph_traces_search_the_graph_in_the_picture(rows):
    def edges(image, drawn):
        near = [(a, b) for a, b in combinations(NODES, 2) if math.dist(NODES[a], NODES[b]) < 70]
        middles = {frozenset(e): np.add(NODES[e[0]], NODES[e[1]]) // 2 for e in near}
        return {edge for edge, (x, y) in middles.items() if drawn(image, x, y)}

    def coloured(image, colour):
        return {node for node, (x, y) in NODES.items() if shows(image, x - 10, y, colour)}

    for row in sound(rows[GRAPHS]):
        start, goal = re.findall(r"node (\w)", row["Question"])
        problem = pixels(row, "problem_image_1")
        assert (coloured(problem, GREEN), coloured(problem, RED)) == ({start}, {goal})
        graph = edges(problem, lambda *at: not shows(*at, PAPER))
        order, distance = [start], {start: 0}
        steps = re.findall(r"Take node (\w) from the queue\. .*?(?:: (.*))?\.\n", row[TRACE])
        *keys, last = references(row[TRACE])
        for number, ((node, found), key) in enumerate(zip(steps, keys, strict=True)):
            new = [other for other in NODES if {node, other} in graph and other not in distance]
            assert (node, found) == (order[number], ", ".join(new))
            order += new
            distance |= dict.fromkeys(new, distance[node] + 1)
            assert coloured(pixels(row, key), BLUE) == set(order[1 : number + 1])
        path = re.search(r"along (.*)\.", row[TRACE])[1].split(" - ")
        assert (path[0], path[-1]) == (start, goal)
        assert int(row["Final Answer"]) == distance[goal] == len(path) - 1
        marked = edges(pixels(row, last), lambda *at: shows(*at, GREEN))
        assert marked == set(map(frozenset, pairwise(path))) <= graph


def test_maze_traces_reach_the_goal_without_crossing_a_wall(rows):
    directions = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}
    for row in sound(rows[MAZES]):
        maze = pixels(row, "problem_image_1")
        assert shows(maze, CELL // 2, CELL, INK)
        assert shows(maze, CELL - 8, CELL, GREEN)
        x = y = CELL
        walked = []
        steps = re.findall(r"Go (.*), to row (\d+), column (\d+)", row[TRACE])
        for (moves, *place), key in zip(steps, references(row[TRACE]), strict=True):
            drawn = pixels(row, key)
            for move in moves.split(", "):
                dx, dy = (CELL // 2 * unit for unit in directions[move])
                assert shows(maze, x + dx, y + dy, PAPER)
                assert shows(drawn, x + dx, y + dy, AMBER)
                x, y = x + 2 * dx, y + 2 * dy
                walked.append(move)
            assert [y // CELL, x // CELL] == list(map(int, place))
        assert shows(maze, x - 8, y, RED)
        assert row["Final Answer"] == ", ".join(walked)
        assert f"after {len(walked)} moves" in row[TRACE]


def test_the_jigsaw_answer_is_the_piece_with_the_smoothest_seam(rows):
    for row in sound(rows[JIGSAWS]):
        top, left = ((int(n) - 1) * PIECE for n in re.findall(r" (\d)\b", row["Question"]))
        hole = np.s_[top : top + PIECE, left : left + PIECE]
        puzzle, sheet = pixels(row, "problem_image_1"), pixels(row, "problem_image_2")
        assert puzzle[hole].mean() > 250
        pieces, seams = {}, {}
        for number, letter in enumerate("ABCD"):
            pieces[letter] = sheet[GAP:, GAP + number * (PIECE + GAP) :][:PIECE, :PIECE]
            puzzle[hole] = pieces[letter]
            around = puzzle[max(top - 2, 0) : top + PIECE + 2, max(left - 2, 0) : left + PIECE + 2]
            seams[letter] = sum(np.abs(np.diff(around, axis=a)).sum() for a in (0, 1)) - sum(
                np.abs(np.diff(pieces[letter][2:-2, 2:-2], axis=a)).sum() for a in (0, 1)
            )
        tried = re.findall(r"Try option (\w)", row[TRACE])
        assert row["Final Answer"] == tried[-1] == min(seams, key=seams.get)
        for letter, key in zip(tried, references(row[TRACE]), strict=True):
            assert np.abs(pixels(row, key)[hole] - pieces[letter]).mean() < 6


def test_a_second_writing_gives_the_same_bytes(corpus, tmp_path):
    write_corpus(tmp_path)
    files = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.parquet")]
    assert len(files) == 8
    for file in files:
        assert (tmp_path / file).read_bytes() == (corpus.source.parent / file).read_bytes()
