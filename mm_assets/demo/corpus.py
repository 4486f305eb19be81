"""A corpus in the Zebra-CoT layout whose traces are true, with a few rows broken on purpose."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets.demo.graphs import graph_puzzles
from mm_assets.demo.jigsaws import jigsaw_puzzles
from mm_assets.demo.mazes import maze_puzzles
from mm_assets.demo.puzzle import Puzzle

Row = dict[str, Any]

GRAPHS = "Scientific Reasoning - Graph Algorithms"
JIGSAWS = "2D Visual Reasoning - Visual Jigsaw"
MAZES = "Visual Logic & Strategic Games - Maze"

_QUESTION, _TRACE, _ANSWER = "Question", "Text Reasoning Trace", "Final Answer"
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_SHARDS_PER_CONFIG = 2
_RELEASED_GRAPH_IMAGES = 9


@dataclass(frozen=True)
class DemoCorpus:
    source: Path
    overlay: Path


@dataclass(frozen=True)
class _Config:
    name: str
    puzzles: Callable[[Random], Iterator[Puzzle]]
    rows_per_shard: int
    problem_images: int
    reasoning_images: int
    faults: dict[int, Callable[[Row], Row]]
    """The cells to replace, by row number within the config."""


def _reference(key: str) -> str:
    return f"<image_start>[{key}]<image_end>"


def _refer_twice(row: Row) -> Row:
    return {_TRACE: f"{row[_TRACE]}\n{_reference('reasoning_image_1')}"}


def _truncate(row: Row) -> Row:
    data = row["problem_image_1"]["bytes"]
    return {"problem_image_1": {"bytes": data[: len(data) // 2], "path": None}}


_CONFIGS = (
    _Config(
        JIGSAWS,
        jigsaw_puzzles,
        rows_per_shard=56,
        problem_images=2,
        reasoning_images=4,
        faults={
            21: lambda row: {"reasoning_image_1": None},
            78: lambda row: {_TRACE: f"THOUGHT 0: Option {row[_ANSWER]} fits."},
        },
    ),
    _Config(
        GRAPHS,
        graph_puzzles,
        rows_per_shard=36,
        problem_images=1,
        reasoning_images=19,
        faults={50: _refer_twice},
    ),
    _Config(
        MAZES,
        maze_puzzles,
        rows_per_shard=58,
        problem_images=1,
        reasoning_images=4,
        faults={13: lambda row: {_ANSWER: ""}, 94: _truncate},
    ),
)


def write_corpus(folder: Path, *, seed: int = 0) -> DemoCorpus:
    """Writes `source/` and `overlay/` under `folder`, the same bytes each time."""
    corpus = DemoCorpus(folder / "source", folder / "overlay")
    for config in _CONFIGS:
        puzzles = config.puzzles(Random(f"{seed} {config.name}"))
        size = config.rows_per_shard
        rows = [_row(puzzle) for puzzle in islice(puzzles, _SHARDS_PER_CONFIG * size)]
        for number, fault in config.faults.items():
            rows[number] |= fault(rows[number])
        for shard in range(_SHARDS_PER_CONFIG):
            name = f"train-{shard:05}-of-{_SHARDS_PER_CONFIG:05}.parquet"
            table = pa.Table.from_pylist(rows[shard * size : (shard + 1) * size], _schema(config))
            if config.name == GRAPHS:
                _write(table, corpus.overlay / "data" / name, row_group_size=10)
                late = range(_RELEASED_GRAPH_IMAGES + 1, config.reasoning_images + 1)
                table = table.drop_columns([f"reasoning_image_{number}" for number in late])
            _write(table, corpus.source / config.name / name, row_group_size=16)
    return corpus


def _row(puzzle: Puzzle) -> Row:
    shown = {f"problem_image_{n}": data for n, data in enumerate(puzzle.shown, 1)}
    drawn = {f"reasoning_image_{n}": data for n, (_, data) in enumerate(puzzle.steps, 1)}
    thoughts = [
        f"{text}\n{_reference(key)}" for (text, _), key in zip(puzzle.steps, drawn, strict=True)
    ]
    return {
        _QUESTION: "\n".join([puzzle.question, *map(_reference, shown)]),
        _TRACE: "\n".join(
            f"THOUGHT {n}: {text}" for n, text in enumerate([*thoughts, puzzle.conclusion])
        ),
        _ANSWER: puzzle.answer,
        **{key: {"bytes": data, "path": None} for key, data in (shown | drawn).items()},
    }


def _schema(config: _Config) -> pa.Schema:
    counts = {"problem": config.problem_images, "reasoning": config.reasoning_images}
    keys = [f"{kind}_image_{n + 1}" for kind, count in counts.items() for n in range(count)]
    return pa.schema(
        dict.fromkeys((_QUESTION, _TRACE, _ANSWER), pa.string()) | dict.fromkeys(keys, _IMAGE)
    )


def _write(table: pa.Table, path: Path, row_group_size: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=row_group_size)
