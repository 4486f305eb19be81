import pytest

from mm_assets.errors import StoreError
from mm_assets.lineage.diff import Difference, diff
from mm_assets.sources.identity import sample_id
from mm_assets_tests.kit.corpus import edited, make_row, png
from mm_assets_tests.kit.forging import with_entries
from mm_assets_tests.kit.project import CHESS_0, MAZE
from mm_assets_tests.kit.stores import current_records, file_of


def after_building(project, **settings):
    old = current_records(project)[0].id
    project.build(**settings)
    return diff(str(project.store), old[:8], "current")


def aspects(found):
    return {(change.shard, change.row): change.aspects for change in found.changed}


def test_each_edit_of_the_source_shows_as_what_it_is(built):
    rows = [make_row(0, answer="Other."), edited(make_row(1), last_picture=png(77)), make_row(2)]
    built.write(CHESS_0, [*rows, make_row(3, answer=""), make_row(99)])
    built.write(MAZE, [make_row(4)])
    found = after_building(built)
    assert aspects(found) == {(CHESS_0, 0): ["text", "tokens"], (CHESS_0, 1): ["images"]}
    assert [(s.sample_id, s.rejected) for s in found.added] == [
        (sample_id("Chess", CHESS_0, 4), "empty_text")
    ]
    assert [(s.shard, s.row, s.rejected) for s in found.removed] == [
        (CHESS_0, 3, "empty_text"),
        (MAZE, 2, None),
    ]
    assert (found.unchanged, found.moved, found.contracts) == (2, [], [])
    back = diff(str(built.store), found.new, found.old)
    assert (back.added, back.removed, back.changed) == (found.removed, found.added, found.changed)


@pytest.mark.parametrize(
    ("setting", "value", "expected", "contract"),
    [
        ("system_prompt", "Be brief.", ["tokens"], "tokenizer.render.system_prompt"),
        ("precision", "float32", ["codes"], "encoder.precision"),
        ("decode", "plain", ["pixels"], None),
    ],
)
def test_a_setting_shows_with_its_contract_and_what_it_changed(
    built, setting, value, expected, contract
):
    was = current_records(built)[1].settings[setting]
    found = after_building(built, **{setting: value})
    assert list(aspects(found).values()) == [expected] * 6
    assert Difference(setting, was, value) in found.settings
    assert found.contracts == ([Difference(contract, was, value)] if contract else [])


def test_new_split_settings_move_samples_and_change_none(built):
    found = after_building(built, test_fraction=0, validation_fraction=0)
    assert sorted((move.old, move.new) for move in found.moved) == [
        ("test", "train"),
        ("test", "train"),
        ("validation", "train"),
    ]
    assert (found.changed, found.unchanged) == ([], 3)


def test_a_teacher_that_is_dropped_changes_every_sample(taught):
    teacher = current_records(taught)[1].contracts["teacher"].fingerprint
    found = after_building(taught)
    assert list(aspects(found).values()) == [["teacher"]] * 6
    assert found.contracts == [Difference("teacher", teacher, None)]


def test_a_repair_that_came_out_with_other_bytes_shows_as_recomputed(built, monkeypatch):
    (built.store / file_of(built, "codes", 1).name).unlink()
    monkeypatch.setattr(*with_entries("codes", lambda entries: [b"\0" + e[1:] for e in entries]))
    assert aspects(after_building(built)) == {(MAZE, 0): ["recomputed"], (MAZE, 2): ["recomputed"]}


def test_the_same_entries_in_other_segments_are_no_change(built, monkeypatch):
    before = file_of(built, "codes", 1)
    built.write(MAZE, [*built.rows[MAZE], make_row(6)])
    monkeypatch.setattr(*with_entries("codes", list))
    found = after_building(built)
    assert file_of(built, "codes", 1) != before
    assert (len(found.added), found.changed, found.unchanged) == (1, [], 6)


def test_an_unknown_release_is_refused(built_once):
    with pytest.raises(StoreError, match="'nope'"):
        diff(str(built_once.store), "nope", "current")
