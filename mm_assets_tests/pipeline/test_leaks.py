"""No drawn row is held out while its picture, or a copy of it, is in train."""

import hashlib
import io

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mm_assets import open_cache
from mm_assets.cli.commands.build import say_kept
from mm_assets.lineage.audit import audit
from mm_assets.lineage.checks import Published, held_out_leaks
from mm_assets.pipeline.choosing.placing import Links, place
from mm_assets.pipeline.splits import Ranked, as_units
from mm_assets.settings import Settings
from mm_assets.store.formats.digests import WHOLE
from mm_assets.store.ledger import PLACEMENT
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.corpus import png, saved

QUARTERS = {"test_fraction": 0.25, "validation_fraction": 0.25}


@pytest.fixture
def chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Chats(tmp_path)


def asking(chats, *pictures, question="What is it?"):
    """Picture N is a PNG, and -N the same picture, larger and saved as JPEG."""
    for number in pictures:
        picture = Image.open(io.BytesIO(png(100 + abs(number), (128, 128))))
        data = saved(picture.resize((160, 160)), "JPEG", quality=95) if number < 0 else None
        (chats.source / f"p{number}.png").write_bytes(data or saved(picture))
    names = [f"p{number}.png" for number in pictures]
    return said("<image>" * len(names) + question, "This.", images=names)


def splits(chats, rows, **settings):
    cache = chats.write("rows.jsonl", rows).cache(**QUARTERS | settings)
    assert audit(str(chats.store), drift=False).faults == ()
    return cache.manifest["split"].tolist()


def test_questions_about_one_picture_share_a_split_and_rewording_moves_none(chats):
    found = splits(chats, [asking(chats, n // 3, question=f"Is it {n}?") for n in range(24)])
    assert [len(set(found[n : n + 3])) for n in range(0, 24, 3)] == [1] * 8
    assert (found.count("test"), found.count("validation")) == (6, 6)
    assert splits(chats, [asking(chats, n // 3, question=f"And {n}?") for n in range(24)]) == found


def test_a_setting_that_rewords_rows_without_pictures_moves_none(chats):
    rows = [{"question": f"What is {n} and {n}?", "answer": 2 * n} for n in range(24)]
    found = splits(chats, rows)
    assert splits(chats, rows, prompt_template="Be brief. {{ question }}") == found


def test_rows_that_share_a_picture_or_a_question_in_any_way_are_drawn_together(chats):
    def later_turn(n):
        return said(f"Ready, {n}?", "Yes.", "<image>Now?", "This.", images=[f"p{n}.png"])

    pairs = {
        "near-copy": [(asking(chats, n), asking(chats, -n)) for n in range(1, 9)],
        "second picture": [(asking(chats, n), asking(chats, 50 + n, n)) for n in range(11, 19)],
        "later turn": [(asking(chats, n), later_turn(n)) for n in range(21, 29)],
        "punctuation": [(said(f"What is {n}?", "X"), said(f"what, is {n}", "X")) for n in range(8)],
    }
    for kind, some in pairs.items():
        chats.write(f"{kind}/rows.jsonl", [row for pair in some for row in pair])
    manifest = chats.cache(**QUARTERS).manifest
    assert audit(str(chats.store), drift=False).faults == ()
    for kind in pairs:
        found = manifest[manifest["config"] == kind]["split"].tolist()
        assert found[::2] == found[1::2], kind
        assert (found.count("test"), found.count("validation")) == (4, 4), kind


def test_a_held_out_question_names_its_first_copy_among_many_partitions(chats):
    chats.write("train.jsonl", [said(f"What is {n % 10}?", f"It is {n}.") for n in range(30)])
    chats.write("test.jsonl", [said(f"what is {n}", "So.") for n in (7, 99, 2)])
    cache = chats.cache(partition_rows=4)
    ids = cache.manifest.set_index(["shard", "row"])["sample_id"]
    leaks = held_out_leaks(Published(Store(chats.store), cache.release)).offenders
    assert [(one.id, one.why.split()[-1]) for one in leaks] == [
        (ids["test.jsonl", 0], ids["train.jsonl", 7]),
        (ids["test.jsonl", 2], ids["train.jsonl", 2]),
    ]


def test_a_picture_that_many_rows_have_keeps_them_in_train(chats):
    alone = [asking(chats, 0, question=f"Is it {n}?") for n in range(12)]
    beside_another = [asking(chats, 1, n) for n in range(20, 32)]
    rows = [*alone, *beside_another, *(asking(chats, n) for n in range(2, 10))]
    found = splits(chats, rows, test_fraction=0.45, validation_fraction=0.45)
    assert set(found[:24]) == {"train"}
    assert "train" not in found[24:]


def test_a_new_row_joins_its_held_out_picture_and_moves_rows_only_by_tying_them_to_train(chats):
    rows = [asking(chats, n) for n in range(1, 9)]
    first = splits(chats, rows)
    tests, validations, trained = (
        [n for n, own in enumerate(first, 1) if own == split]
        for split in ("test", "validation", "train")
    )
    joining = asking(chats, -tests[0])
    ties = [asking(chats, tests[1], validations[1]), asking(chats, validations[0], -trained[-1])]
    found = splits(chats, [*rows, joining, *ties])
    first[validations[0] - 1] = "train"
    assert found == [*first, "test", "validation", "train"]
    assert (chats.result["groups_left_train"], chats.result["groups_joined_train"]) == (0, 1)
    assert splits(chats, rows) == first


def test_a_picture_that_was_trained_on_beside_another_is_never_held_out(chats):
    first = splits(chats, [asking(chats, n, n + 1) for n in range(0, 16, 2)])
    assert splits(chats, [asking(chats, n) for n in range(16)]) == np.repeat(first, 2).tolist()


def test_a_test_file_takes_no_other_question_about_its_picture_out_of_train(chats):
    chats.write("test.jsonl", [asking(chats, 1, question="Whose is it?")])
    found = splits(chats, [asking(chats, 1), asking(chats, 2)], validation_fraction=0)
    assert found == ["train", "train", "test"]


def test_split_settings_and_evaluation_sets_stay_until_a_build_names_others(
    chats, tmp_path, capsys, monkeypatch
):
    benchmark = Chats(tmp_path / "benchmark")
    benchmark.write("rows.jsonl", [asking(benchmark, 3)])
    chats.write("rows.jsonl", [asking(chats, n) for n in range(9)])
    first = chats.build(eval_sets=benchmark.source, test_fraction=0.25)
    assert (first["left_out"], first["configs"]["default"]["test"]) == ({"eval_overlap": 1}, 2)
    assert tuple(chats.resolved().kept) == ("test_fraction", "eval_sets")
    assert chats.build()["release"] == first["release"]
    assert chats.build(system_prompt="Be brief.")["configs"] == first["configs"]
    assert chats.build(eval_sets="")["left_out"] == {}
    (tmp_path / "mm-assets.toml").write_text("test_fraction = 0\n")
    say_kept(chats.resolved(), as_json=False)
    assert "Not kept from the store's last build: test_fraction=0.25." in capsys.readouterr().out
    assert chats.build()["groups_joined_train"] == 2
    assert len(open_cache(chats.store, "test")) == 0
    (tmp_path / "mm-assets.toml").write_text("")
    assert chats.resolved().settings.test_fraction == 0.01
    monkeypatch.chdir(benchmark.folder)
    assert chats.resolved().settings.test_fraction == 0


def digests(names):
    return [hashlib.sha256(str(name).encode()).hexdigest() for name in names]


def placed_after(ledger, rows, alike, **settings):
    """Each row is a set of pictures, and `alike` tells whether two pictures are copies."""

    def search(wanted):
        pairs = [(a, b) for a in wanted for b in range(len(rows)) if touch(rows[a], rows[b], alike)]
        return np.array(pairs).reshape(-1, 2).T

    prompts = pa.array(digests(map(sorted, rows)))
    uses = [(number, [picture]) for number, row in enumerate(rows) for picture in row]
    pictures = np.frombuffer(bytes.fromhex("".join(digests(one for _, one in uses))), WHOLE)
    links = Links(np.array([number for number, _ in uses]), pictures, search)
    units = as_units([(pa.table([prompts, prompts], ["unit", "prompt"]), 0, True, None)])
    placed = place(units, ledger, ledger[:0], Settings(**settings), np.ones(len(rows), bool), links)
    ledger = np.concatenate([ledger, placed.entries])
    ranked = Ranked(units, ledger)
    assert ranked.drawn[ranked.unit].tolist() == placed.splits.tolist()
    return placed.splits, ledger


def touch(row, other, alike):
    return any(a == b or alike(a, b) for a in row for b in other)


@pytest.mark.parametrize(("scenes", "frames"), [(15, 12), (10, 9), (8, 20)])
def test_scenes_of_many_near_copies_are_drawn_whole_and_stay(scenes, frames):
    def alike(a, b):
        return a // frames == b // frames

    rows, settings = [{n} for n in range(scenes * frames)], {"test_fraction": 0.05}
    first, ledger = placed_after(np.empty(0, PLACEMENT), rows, alike, **settings)
    assert np.bincount(first).tolist() == [(scenes - 2) * frames, frames, frames]
    assert placed_after(ledger, rows, alike, **settings)[0].tolist() == first.tolist()


@pytest.mark.parametrize(("frames", "held_out"), [(30, 30), (300, 0)])
def test_a_chain_of_copies_is_drawn_whole_or_stays_in_train(frames, held_out):
    def alike(a, b):
        return a // frames == b // frames and abs(a - b) == 1

    rows, ledger = [{n} for n in range(600)], np.empty(0, PLACEMENT)
    codes = placed_after(ledger, rows, alike, validation_fraction=0)[0].reshape(-1, frames)
    assert (codes == codes[:, :1]).all()
    assert np.count_nonzero(codes) == held_out


@given(
    st.lists(st.lists(st.sets(st.integers(0, 59), min_size=1, max_size=2), min_size=1), max_size=4),
    st.sets(st.tuples(st.integers(0, 59), st.integers(0, 59)), max_size=40),
)
def test_no_history_holds_out_a_trained_picture_or_a_copy_of_one_in_train(history, copies):
    def alike(a, b):
        return (a, b) in copies or (b, a) in copies

    ledger, trained = np.empty(0, PLACEMENT), set()
    for rows in history:
        codes, ledger = placed_after(ledger, rows, alike, **QUARTERS)
        train, held_out = np.flatnonzero(codes == 0), np.flatnonzero(codes > 0)
        assert len(train) + len(held_out) == len(rows)
        trained |= {picture for number in train for picture in rows[number]}
        assert not any(touch(rows[a], rows[b], alike) for a in held_out for b in train)
        assert all(trained.isdisjoint(rows[number]) for number in held_out)
        again, longer = placed_after(ledger, rows, alike, **QUARTERS)
        assert (again.tolist(), len(longer)) == (codes.tolist(), len(ledger))
