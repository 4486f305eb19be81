"""A corpus in the Zebra-CoT layout whose traces are true, with a few rows broken on purpose."""

from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets.demo.mazes import MOST_STEPS, Maze, Puzzle

Row = dict[str, Any]

GRAPHS = "Scientific Reasoning - Graph Algorithms"
MAZES = "Visual Logic & Strategic Games - Maze"

_QUESTION, _TRACE, _ANSWER = "Question", "Text Reasoning Trace", "Final Answer"
_PROBLEM, _FIRST_STEP = "problem_image_1", "reasoning_image_1"
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_SHARDS = 3
_RELEASED_STEPS = 9
"""Zebra-CoT's graph shards stop at this picture, and its overlay has the rest."""


@dataclass(frozen=True)
class DemoCorpus:
    source: Path
    overlay: Path


def write_corpus(folder: Path, *, seed: int = 0) -> DemoCorpus:
    """Writes `source/` and `overlay/` under `folder`, the same bytes each time."""
    corpus, random = DemoCorpus(folder / "source", folder / "overlay"), Random(seed)
    # The shortest first, since a store's first build prints its first sample.
    searches = sorted((_row(Maze(random).searched()) for _ in range(72)), key=len)
    mazes = [Maze(random) for _ in range(204)]
    walks = [_row(maze.walked(random.randint(2, 4))) for maze in mazes]
    # Second traces for some questions: one group each, with pictures in common.
    walks += [_row(maze.walked(1)) for maze in mazes[:24]]

    searches[50][_TRACE] += f"\n{_reference(_FIRST_STEP)}"
    walks[33][_ANSWER] = ""
    walks[61][_FIRST_STEP] = None
    walks[94][_PROBLEM]["bytes"] = walks[94][_PROBLEM]["bytes"][:200]
    walks[178][_TRACE] = "THOUGHT 0: Follow the corridor."

    _write(corpus.source / MAZES, walks, _RELEASED_STEPS)
    _write(corpus.source / GRAPHS, searches, _RELEASED_STEPS)
    _write(corpus.overlay / "data", searches, MOST_STEPS)
    return corpus


def _reference(key: str) -> str:
    return f"<image_start>[{key}]<image_end>"


def _row(puzzle: Puzzle) -> Row:
    pictures, thoughts = {_PROBLEM: puzzle.picture}, []
    for number, (text, picture) in enumerate(puzzle.steps, 1):
        pictures[key := f"reasoning_image_{number}"] = picture
        thoughts.append(f"{text}\n{_reference(key)}")
    numbered = (f"THOUGHT {n}: {text}" for n, text in enumerate([*thoughts, puzzle.conclusion]))
    return {
        _QUESTION: f"{puzzle.question}\n{_reference(_PROBLEM)}",
        _TRACE: "\n".join(numbered),
        _ANSWER: puzzle.answer,
        **{key: {"bytes": data, "path": None} for key, data in pictures.items()},
    }


def _write(folder: Path, rows: list[Row], steps: int) -> None:
    """With the pictures of only so many `steps`."""
    keys = [_PROBLEM, *(f"reasoning_image_{number + 1}" for number in range(steps))]
    types = dict.fromkeys((_QUESTION, _TRACE, _ANSWER), pa.string()) | dict.fromkeys(keys, _IMAGE)
    table, size = pa.Table.from_pylist(rows, pa.schema(types)), len(rows) // _SHARDS
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(_SHARDS):
        path = folder / f"train-{shard:05}-of-{_SHARDS:05}.parquet"
        pq.write_table(table.slice(shard * size, size), path, row_group_size=16)
