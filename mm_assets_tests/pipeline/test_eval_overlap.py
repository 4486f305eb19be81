"""Rows that repeat an evaluation set stay out of train."""

import base64
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw, ImageFilter

from benchmarks.overlap import match_rates
from mm_assets.errors import SourceError
from mm_assets.io.digests import Memo
from mm_assets.lineage.audit import audit
from mm_assets.pipeline.matching.evaluation import EvalSets
from mm_assets.pipeline.matching.pictures import PictureIndex
from mm_assets.settings import Settings
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.corpus import saved, write_shard, zebra_row
from mm_assets_tests.kit.pages import Page, having, text

ALL_TRAIN = {"test_fraction": 0, "validation_fraction": 0}
STOCK = "Answer the following question with one word or a short phrase, and give no reasons at all."
STORY = (
    "A farmer has seventeen sheep and buys four more at the market on each of three Mondays in "
    "a row, and then sells half of the flock. How many are left?"
)


def scene(seed, dot=None):
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    picture = Image.fromarray(blocks).resize((192, 192)).filter(ImageFilter.GaussianBlur(4))
    if dot:
        ImageDraw.Draw(picture).rectangle([*dot, dot[0] + 5, dot[1] + 5], fill="black")
    return picture


def near_copy(seed):
    return saved(scene(seed).resize((150, 150)), "JPEG", quality=70)


COPY = near_copy(0)
FORMS = ["messages", "prompt", "pairs", "picture alone", "tsv", "zebra", "numbered", "unnamed"]


@pytest.fixture
def chats(tmp_path):
    """The second picture is the first, but for one small piece."""
    chats = Chats(tmp_path)
    for number, picture in enumerate([scene(0), scene(0, (90, 90)), scene(1)]):
        picture.save(chats.source / f"{number}.png")
    return chats.write(
        "rows.json", [said("Describe.", "It.", images=[f"{n}.png"]) for n in range(3)]
    )


def write_eval(folder, form, copy=COPY):
    (folder := folder / "bench").mkdir(parents=True)
    (folder / "a.jpg").write_bytes(copy)
    asked = [{"role": "user", "content": [{"type": "image", "image": "a.jpg"}, "Describe."]}]
    plain = {
        "messages": {"messages": asked},
        "prompt": {"question": "Describe.", "image": "a.jpg"},
        "pairs": {"texts": [{"user": "Describe."}], "images": ["a.jpg"]},
        "picture alone": {"file_name": "a.jpg"},
    }
    cell = {"bytes": copy, "path": None}
    if form in plain:
        (folder / "test.json").write_text(json.dumps([plain[form]]))
    elif form == "tsv":
        row = f"Describe.\t{base64.b64encode(copy).decode()}"
        (folder / "test.tsv").write_text(f"question\timage\n{row}\n")
    elif form == "zebra":
        write_shard(folder / "test.parquet", [zebra_row(problem=[copy], reasoning=0)])
    else:
        fields = (
            {"image_1": cell, "image_2": None}
            if form == "numbered"
            else {"image": "gone/1.jpg", "decoded": cell}
        )
        pq.write_table(
            pa.Table.from_pylist([{"question": "Describe.", **fields}]), folder / "t.parquet"
        )
    return [str(folder)]


def test_a_near_copy_is_left_out_and_never_encoded_but_another_step_or_a_stock_question_stays(
    chats,
):
    """Each form of evaluation set has the copy of one row."""
    rows, sets = [], []
    for number, form in enumerate(FORMS):
        sets += write_eval(chats.folder / form, form, near_copy(number))
        for name, picture in (("same", scene(number)), ("step", scene(number, (90, 90)))):
            picture.save(chats.source / f"{name}{number}.png")
            rows.append(said("Describe.", "It.", images=[f"{name}{number}.png"]))
    cache = chats.write("rows.json", rows).cache(eval_sets=sets, **ALL_TRAIN)
    assert list(cache.manifest["row"]) == list(range(1, 16, 2))
    assert (chats.result["left_out"], chats.result["images_encoded"]) == ({"eval_overlap": 8}, 8)
    for number, detail in enumerate(cache.left_out["detail"], 1):
        assert f"evaluation set {number}," in detail


def test_an_overlap_is_shown_beside_its_twin_and_is_undone_by_the_setting(chats):
    whole, sets = chats.build(**ALL_TRAIN), write_eval(chats.folder, "prompt")
    assert chats.build(eval_sets=sets, **ALL_TRAIN)["images_encoded"] == 0
    assert audit(str(chats.store), deep=True).faults == ()
    (pair,) = having(Page(chats).section("left-out"), "pair")
    urls = [image.get("src").partition(",")[2] for image in pair.iter("img")]
    assert [Image.open(io.BytesIO(base64.b64decode(url))).size for url in urls] == [
        (192, 192),
        (150, 150),
    ]
    assert "rows.json, row 0" in text(pair)
    assert "test.json, row 0" in text(pair)
    assert chats.build(eval_sets=sets, **ALL_TRAIN)["shards_built"] == 0
    assert chats.build(eval_sets=[], **ALL_TRAIN)["release"] == whole["release"]


def test_a_held_out_row_stays_and_its_near_copy_in_train_is_a_leak(chats):
    (chats.source / "copy.jpg").write_bytes(COPY)
    chats.write("test.json", [said("Look.", "Seen.", images=["copy.jpg"]), said(STORY, "14.5")])
    chats.write("more.json", [said(f"Think hard. {STORY}", "Some.")])
    chats.build(**ALL_TRAIN)
    page = Page(chats)
    assert page.report.leaks == 2
    assert ["more.json, row 0" in text(one) for one in having(page.section("leaks"), "pair")] == [
        False,
        True,
    ]

    cache = chats.cache(eval_sets=write_eval(chats.folder, "prompt"), **ALL_TRAIN)
    assert list(cache.left_out["shard"]) == ["rows.json"]
    assert (cache.manifest["split"] == "test").sum() == 2


def test_rows_with_no_picture_overlap_by_their_question_but_not_by_a_stock_phrase(chats):
    questions = ["What is 2 + 2?", STORY, f"{STOCK} Who wrote Emma?", f"{STOCK} Who wrote Ulysses?"]
    rows = [*({"question": one} for one in questions), {"question": "Describe.", "image": "a.jpg"}]
    (sets,) = write_eval(chats.folder, "prompt")
    (chats.folder / "bench/test.json").write_text(json.dumps(rows))
    overlaps = {
        "  what IS \uff12+2": True,
        "What is 2 * 2?": False,
        STORY.replace("How many are left?", "What remains?"): True,
        f"{STOCK} Who wrote Emma?": True,
        f"{STOCK} What colour is grass?": False,
        "Describe.": False,
    }
    pictured = said("What is 2 + 2?", "Five.", images=["2.png"])
    chats.write("rows.json", [*(said(one, "So.") for one in overlaps), pictured])
    cache = chats.cache(eval_sets=[sets], **ALL_TRAIN)
    assert list(cache.left_out["row"]) == [n for n, out in enumerate(overlaps.values()) if out]


def test_an_evaluation_set_that_cannot_be_read_is_never_passed_over_in_silence(chats):
    with pytest.raises(SourceError, match=r"In eval_sets, .*nowhere.* does not exist"):
        chats.build(eval_sets=[str(chats.folder / "nowhere")])
    sets, good = write_eval(chats.folder, "prompt"), {"question": "What?", "image": "a.jpg"}
    (chats.folder / "bench/test.json").write_text(json.dumps([good, good | {"image": "b.jpg"}]))
    with pytest.raises(SourceError, match=r"1 of 2 rows of .* cannot be read.* test.json, row 1"):
        chats.build(eval_sets=sets)
    (chats.folder / "bench/a.jpg").write_text("no picture")
    with pytest.raises(SourceError, match=r"2 of 2 rows of .* cannot be read"):
        chats.build(eval_sets=sets)


@pytest.mark.parametrize(
    ("name", "text", "holds_rows"),
    [
        ("more.xlsx", "PK", True),
        ("more.jsonl.zst", "zstd", True),
        ("more.csv", "frage,antwort\nWer?,Ich.\nWo?,Hier.\n", True),
        ("info.json", '{"version": 1}', False),
        ("images.zip", "PK", False),
    ],
)
def test_a_skipped_file_of_evaluation_rows_fails_the_build(tmp_path, name, text, holds_rows):
    (tmp_path / "test.jsonl").write_text('{"question": "Why?"}')
    (tmp_path / name).write_text(text)
    sets = EvalSets(Settings(eval_sets=[{"source": str(tmp_path)}]), Memo(None))
    if holds_rows:
        with pytest.raises(SourceError, match=f"In eval_sets, .*: {name} .* could stay in train"):
            sets.parts()
        sets = EvalSets(Settings(eval_sets=[{"source": str(tmp_path / "test.jsonl")}]), Memo(None))
    assert [row.turns for row in sets.prompts().rows] == [["Why?"]]


@pytest.mark.parametrize("count", [600, 9000])
def test_the_index_finds_every_hash_within_eight_bits_and_no_other(count):
    random = np.random.default_rng(0)
    bits = random.integers(0, 2, (count, 64), dtype=np.uint8)
    flips = np.array([random.permutation(64) < n % 12 for n in range(600)])
    ours, theirs = (
        {f"{side}{n}": np.packbits(row).tobytes().hex() + "00" * 256 for n, row in enumerate(rows)}
        for side, rows in (("a", bits), ("b", bits[:600] ^ flips))
    )

    def flat(names):
        return dict.fromkeys(names, np.zeros((64, 64, 3), np.uint8))

    found = PictureIndex(ours, flat).nearest(theirs, flat)
    assert found == {f"b{n}": [f"a{n}"] for n in range(600) if n % 12 <= 8}


@pytest.mark.slow
def test_real_copies_are_found_and_other_steps_of_a_puzzle_are_not(conformance):
    rates = match_rates([conformance / "real/source"])
    assert rates["copies"] > 1000
    assert rates["found"] >= 0.98 * rates["copies"]
    assert rates["falsely matched"] < 0.01 * rates["pictures"]


def test_variants_of_one_question_are_no_stock_phrase_and_alpacas_input_counts(chats):
    variants = [f"{STORY} A: 3 B: 4", f"{STORY} A: 4 B: 3", f"{STORY} A: 3 B: 4 Think it over."]
    (chats.folder / "one.json").write_text(json.dumps([{"question": one} for one in variants]))
    alpaca = [{"instruction": "Translate to French.", "input": "The cat sleeps."}]
    (chats.folder / "two.json").write_text(json.dumps(alpaca))
    asked = [f"Solve: {STORY}", "Translate to French.\nThe cat sleeps.", "Translate to French."]
    chats.write("rows.json", [said(one, "So.") for one in asked])
    sets = [str(chats.folder / name) for name in ("one.json", "two.json")]
    assert list(chats.cache(eval_sets=sets, **ALL_TRAIN).left_out["row"]) == [0, 1]
