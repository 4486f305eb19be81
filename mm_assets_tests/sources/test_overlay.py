import pytest

from mm_assets.errors import ShardError
from mm_assets_tests.kit.corpus import (
    GRAPH,
    TRACE,
    png,
    write_graph_shard,
    write_lines,
    write_shard,
    zebra_row,
)
from mm_assets_tests.kit.validation import open_source, results, samples

ROWS = [zebra_row(seed, reasoning=8 + seed, size=(8, 8)) for seed in range(5)]
PATH = f"{GRAPH}/1.parquet"


@pytest.fixture
def source(tmp_path):
    write_graph_shard(tmp_path / "source", tmp_path / "overlay", ROWS, "1.parquet")
    return tmp_path / "source"


@pytest.fixture
def overlay(tmp_path):
    return str(tmp_path / "overlay")


def test_a_graph_shard_is_completed_whatever_the_row_groups(tmp_path, source, overlay):
    whole = write_shard(tmp_path / "whole.parquet", ROWS)
    assert samples(results(source, overlay=overlay)) == samples(results(whole))


def test_only_the_columns_that_the_shard_lacks_are_taken(source, overlay):
    other = [row | {"reasoning_image_1": {"bytes": png(9)}} for row in ROWS]
    write_shard(f"{overlay}/data/1.parquet", other)
    opened = open_source(source, overlay=overlay)
    facts = opened.inspect(PATH)
    extra = opened.overlay_for(facts)
    assert extra.columns == ["reasoning_image_10", "reasoning_image_11", "reasoning_image_12"]
    (row,) = opened.rows(facts, extra, [4])
    for key in ("reasoning_image_1", "reasoning_image_12"):
        assert row.image_bytes(key) == ROWS[4][key]["bytes"]


def test_other_configs_and_a_complete_graph_shard_need_none(tmp_path):
    write_shard(tmp_path / PATH, [zebra_row(reasoning=19, size=(8, 8))])
    write_shard(tmp_path / "Chess" / "1.parquet", ROWS)
    opened = open_source(tmp_path)
    assert [opened.overlay_for(opened.inspect(s.path)) for s in opened.shards()] == [None, None]


def test_an_unset_or_absent_overlay_names_the_file_that_is_needed(source, overlay):
    with pytest.raises(ShardError, match=r"--overlay at the folder that holds data/1\.parquet"):
        results(source)
    with pytest.raises(ShardError, match=r"overlay file data/1\.parquet is missing from .*/typo"):
        results(source, overlay=f"{overlay}/typo")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[:4], "has 4 rows, and .* has 5"),
        ([*ROWS[:3], ROWS[3] | {TRACE: "Other."}, ROWS[4]], f"at row 3 in the column '{TRACE}'"),
        ([ROWS[0]] * 5, "adds no column"),
    ],
)
def test_a_mismatched_overlay_fails_the_shard(source, overlay, rows, message):
    write_shard(f"{overlay}/data/1.parquet", rows)
    with pytest.raises(ShardError, match=rf"data/1\.parquet .*{message}"):
        results(source, overlay=overlay)


def test_the_rules_are_settings(tmp_path):
    rows = [zebra_row(seed, problem=2) for seed in range(3)]
    lacking = [{k: v for k, v in row.items() if k != "problem_image_2"} for row in rows]
    write_shard(tmp_path / "source" / "Maze" / "1.parquet", lacking)
    write_lines(tmp_path / "more" / "Maze-1.parquet.jsonl", rows)
    found = results(
        tmp_path / "source",
        overlay=str(tmp_path / "more"),
        overlay_configs=["M*"],
        overlay_required_columns=["problem_image_2"],
        overlay_columns="problem_*",
        overlay_path="{config}-{name}.jsonl",
    )
    assert samples(found) == samples(results(write_shard(tmp_path / "whole.parquet", rows)))


def test_an_overlay_that_changes_is_caught_and_dated(source, overlay):
    opened = open_source(source, overlay=overlay)
    facts = opened.inspect(PATH)
    extra = opened.overlay_for(facts)
    rows = opened.rows(facts, extra, [0])
    next(rows)
    changed = write_shard(f"{overlay}/data/1.parquet", ROWS)
    for stream in (rows, opened.rows(facts, extra)):
        with pytest.raises(ShardError, match=r"overlay file data/1\.parquet changed"):
            next(stream)
    assert opened.changed_at(PATH) == changed.stat().st_ctime
