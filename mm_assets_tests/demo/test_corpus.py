"""Each puzzle is solved again from its pixels, and compared with what the trace says."""

import io
import re
from collections import Counter

import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageColor

from mm_assets.demo.corpus import GRAPHS, MAZES, write_corpus
from mm_assets.demo.mazes import AMBER, CELL, GREEN, INK, PAPER, RED

TRACE = "Text Reasoning Trace"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


def read(folder):
    return [row for path in sorted(folder.iterdir()) for row in pq.read_table(path).to_pylist()]


def references(text):
    return re.findall(r"<image_start>\[(\w+)\]<image_end>", text)


def pixels(row, key):
    return Image.open(io.BytesIO(row[key]["bytes"])).load()


def shows(image, x, y, colour):
    return image[x, y] == ImageColor.getrgb(colour)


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
    return {GRAPHS: read(corpus.overlay / "data"), MAZES: read(corpus.source / MAZES)}


def sound(rows):
    return [row for row in rows if fault(row) is None]


def test_a_few_rows_of_each_config_are_broken_in_different_ways(rows):
    assert sum(map(len, rows.values())) == 300
    faults = {config: list(filter(None, map(fault, some))) for config, some in rows.items()}
    assert faults == {
        GRAPHS: ["twice"],
        MAZES: ["no answer", "no image", "truncated", "no reference"],
    }


def test_graph_rows_need_the_overlay_and_agree_with_it(corpus, rows):
    short = read(corpus.source / GRAPHS)
    assert all(a.items() < b.items() for a, b in zip(short, rows[GRAPHS], strict=True))
    assert "reasoning_image_10" not in short[0]
    assert sum("reasoning_image_10" in references(row[TRACE]) for row in short) >= 10


def test_pictures_repeat_but_no_question_picture_crosses_questions(rows):
    everything = [row for some in rows.values() for row in some]
    pictures = Counter(c["bytes"] for r in everything for c in r.values() if isinstance(c, dict))
    assert pictures.total() - len(pictures) > 40
    asked = {(row["problem_image_1"]["bytes"], row["Question"]) for row in everything}
    assert len(asked) == len(dict(asked)) < len(everything)


def test_graph_traces_count_the_cells_that_a_search_of_the_picture_reaches(rows):
    for row in sound(rows[GRAPHS]):
        maze, distance = pixels(row, "problem_image_1"), {(CELL, CELL): 0}
        queue = list(distance)
        for x, y in queue:
            for dx, dy in ((0, -CELL), (0, CELL), (-CELL, 0), (CELL, 0)):
                cell = x + dx, y + dy
                if shows(maze, x + dx // 2, y + dy // 2, PAPER) and cell not in distance:
                    distance[cell] = distance[x, y] + 1
                    queue.append(cell)
        (goal,) = (cell for cell in distance if shows(maze, *cell, RED))
        steps = re.findall(r"Within (\d+) moves, the search reaches (\d+)", row[TRACE])
        assert int(row["Final Answer"]) == int(steps[-1][0]) == distance[goal]
        for (moves, count), key in zip(steps, references(row[TRACE]), strict=True):
            near, drawn = {c for c in distance if distance[c] <= int(moves)}, pixels(row, key)
            assert len(near) == int(count)
            assert {c for c in distance if shows(drawn, *c, AMBER)} == near - {goal, queue[0]}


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


def test_a_second_writing_gives_the_same_bytes(corpus, tmp_path):
    write_corpus(tmp_path)
    files = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.parquet")]
    assert len(files) == 9
    for file in files:
        assert (tmp_path / file).read_bytes() == (corpus.source.parent / file).read_bytes()
