import hashlib
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm_assets import open_cache
from mm_assets.errors import SourceError, StoreError
from mm_assets.pipeline.choosing.placing import place
from mm_assets.pipeline.splits import as_units
from mm_assets.settings import Settings
from mm_assets.store.formats.tables import PLACEMENTS, SPLITS
from mm_assets.store.last_build import resume_settings
from mm_assets.store.ledger import as_placements
from mm_assets_tests.kit.corpus import make_row, png, zebra_row
from mm_assets_tests.kit.project import CHESS_0, MAZE


def units(numbers):
    return [hashlib.sha256(str(number).encode()).hexdigest() for number in numbers]


def placed_by(names, ledger, settings):
    column = pa.array(names, pa.string())
    table = as_units([(pa.table([column, column], ["unit", "prompt"]), 0, True, None)])
    known = as_placements(pa.table([list(ledger), list(ledger.values())], schema=PLACEMENTS))
    found = place(table, known, known[:0], settings, np.ones(len(names), bool))
    placed = {name: SPLITS[code] for name, code in zip(names, found.splits, strict=True)}
    added = {one.tobytes()[:32].hex(): SPLITS[one["split"]] for one in found.entries}
    assert added == {name: split for name, split in placed.items() if name not in ledger}
    return placed


def splits_by_group(project):
    manifest = open_cache(project.store).manifest
    return dict(zip(manifest["group_id"], manifest["split"], strict=True))


@pytest.mark.parametrize(
    ("groups", "settings", "test", "validation"),
    [
        (0, {}, 0, 0),
        (1, {}, 0, 0),
        (2, {}, 1, 0),
        (3, {}, 1, 1),
        (250, {}, 2, 1),
        (1000, {}, 10, 2),
        (60_000, {}, 500, 100),
        (1000, {"test_fraction": 0}, 0, 2),
        (4, {"min_test_groups": 9}, 3, 0),
    ],
)
def test_held_out_splits_take_the_lowest_scores_within_their_bounds(
    groups, settings, test, validation
):
    placed = placed_by(units(range(groups)), {}, Settings(**settings))
    train = groups - test - validation
    in_score_order = [placed[unit] for unit in sorted(placed, key=lambda u: int(u[:16], 16))]
    assert in_score_order == ["test"] * test + ["validation"] * validation + ["train"] * train


@given(st.lists(st.sets(st.integers(0, 60)), max_size=6), st.sampled_from([0.01, 0.2, 0.45]))
def test_no_history_moves_a_unit_or_overfills_a_split(history, fraction):
    settings, ledger = Settings(test_fraction=fraction, validation_fraction=fraction), {}
    for numbers in history:
        placed = placed_by(units(numbers), ledger, settings)
        assert placed.keys() == set(units(numbers))
        assert all(ledger.get(unit, split) == split for unit, split in placed.items())
        new = Counter(split for unit, split in placed.items() if unit not in ledger)
        counts = Counter(placed.values())
        for split in ("test", "validation"):
            assert not new[split] or counts[split] <= max(1, round(len(numbers) * fraction))
        assert counts["train"] or not new
        ledger |= placed


def test_a_group_keeps_its_place_through_growth_removal_and_return(project):
    project.build(test_fraction=0.3)
    first = splits_by_group(project)
    chess = project.rows[CHESS_0]
    project.write(CHESS_0, [make_row(seed) for seed in range(100, 130)])
    project.build(test_fraction=0.3)
    second = splits_by_group(project)
    project.write("Chess/back.parquet", chess)
    result = project.build(test_fraction=0.3)
    assert (first | second).items() <= splits_by_group(project).items()
    assert first.items() <= splits_by_group(project).items()
    assert result["groups_left_train"] == 0


def test_new_split_settings_say_how_many_groups_left_train(built):
    before = splits_by_group(built)
    built.build(include=["Maze*"])
    result = built.build(test_fraction=0.5)
    after = splits_by_group(built)
    left = [group for group in before if before[group] == "train" != after[group]]
    assert result["groups_left_train"] == len(left) > 0


def test_split_unit_images_keeps_rewordings_of_one_picture_together(project):
    rows = [make_row(n, pictures=[png(n % 4)], question=f"Way {n}?") for n in range(16)]
    project.write(MAZE, rows)
    for unit, together in (("group", False), ("images", True)):
        project.build(split_unit=unit, test_fraction=0.3)
        maze = open_cache(project.store, configs=["Maze & Co"]).manifest
        assert (maze.groupby(maze["row"] % 4)["split"].nunique() == 1).all() == together


def test_a_trial_writes_no_ledger_and_never_displaces_a_full_release(project):
    trial = project.build(max_source_shards=1)
    assert (trial["partial"], trial["current"], trial["rows"]) == (True, True, 4)
    assert not (project.store / "ledgers").exists()
    full = project.build()
    again = project.build(max_source_shards=2)
    assert not again["current"]
    assert resume_settings({"store": str(project.store)}).settings.max_source_shards is None
    assert open_cache(project.store).release == full["release"]
    assert len(open_cache(project.store, release=again["release"])) == 8


def test_a_blocked_release_places_no_group(project):
    with pytest.raises(SourceError, match=r"Chess loses 11.1% of its 9 rows \(1 empty_text\)"):
        project.build(max_reject_fraction=0.1)
    assert not (project.store / "ledgers").exists()
    assert project.build(max_reject_fraction=0.2)["images_encoded"] == 0
    with pytest.raises(SourceError, match="max_reject_fraction"):
        project.build(max_reject_fraction=0.1)


def test_a_lost_ledger_stops_the_build_rather_than_move_a_group(built):
    shutil.rmtree(built.store / "ledgers")
    built.write(MAZE, [make_row(1, answer="New.")])
    with pytest.raises(StoreError, match="Both copies of the ledger entry"):
        built.build()


def test_zebra_questions_without_pictures_are_placed_by_their_scores_alone(project):
    """Each has a twin that differs in a comma, which in another layout would tie the two."""
    asked = [f"What is {n // 2}{',' * (n % 2)} squared?" for n in range(20)]
    project.write(MAZE, [zebra_row(n, problem=0, question=text) for n, text in enumerate(asked)])
    project.build(test_fraction=0.25, validation_fraction=0)
    maze = open_cache(project.store, configs=["Maze & Co"]).manifest.sort_values("split_score")
    assert maze["split"].tolist() == ["test"] * 5 + ["train"] * 15
