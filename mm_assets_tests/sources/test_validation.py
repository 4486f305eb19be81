import hashlib
import io

import pytest
from PIL import Image

from mm_assets.sources.pictures import decoding as images
from mm_assets_tests.kit.corpus import ANSWER, png, reference, saved, write_shard, zebra_row
from mm_assets_tests.kit.validation import reasons, results

SHOWN, DRAWN = reference("problem_image_1"), reference("reasoning_image_1")
LIMITS = {"max_text_characters": 400, "max_references": 4, "max_image_pixels": 64 * 64}
LARGE = png(size=(65, 64))


def judged(tmp_path, *rows, **settings):
    write_shard(tmp_path / "Maze" / "a.parquet", rows, row_group_size=3)
    return results(tmp_path, **settings)


def test_a_row_gets_the_first_reason_that_applies(tmp_path):
    cases = [
        (None, zebra_row(reasoning=3)),
        (None, zebra_row(problem=0)),
        (None, zebra_row() | {"reasoning_image_2": {"bytes": b"never decoded"}}),
        ("empty_text", zebra_row() | {ANSWER: None}),
        ("empty_text", zebra_row(question=" \n", trace="x" * 500)),
        ("row_too_large", zebra_row(trace="x" * 500)),
        ("row_too_large", zebra_row(trace=DRAWN * 4)),
        ("missing_reasoning_reference", zebra_row(question=DRAWN, trace="reasoning_image_1")),
        ("question_role_anomaly", zebra_row(question=DRAWN, trace=reference("sketch"))),
        ("unknown_trace_image_role", zebra_row(trace=reference("sketch") * 2)),
        ("duplicate_reference", zebra_row(trace=SHOWN + reference("reasoning_image_9"))),
        ("missing_image", zebra_row(trace=reference("reasoning_image_9"))),
        ("missing_image", zebra_row(problem=[LARGE], reasoning=[b""])),
        ("missing_image", zebra_row(reasoning=[None])),
        ("image_too_large", zebra_row(problem=[b"junk"], reasoning=[LARGE[:-40]])),
        ("undecodable_image", zebra_row(reasoning=[png()[:-40]])),
    ]
    found = judged(tmp_path, *(row for _, row in cases), **LIMITS)
    assert reasons(found) == [reason for reason, _ in cases]
    assert [result.row for result in found] == list(range(len(cases)))
    assert "reasoning_image_1: 65 x 64 pixels" in found[-2].detail


def test_ids_follow_the_contract(tmp_path):
    shown = png(1)
    (row,) = judged(tmp_path, zebra_row(problem=[shown], question=f" Große\n Frage {SHOWN}"))
    picture = b"\0" + hashlib.sha256(shown).digest()
    wording = f"grosse frage {SHOWN}".encode()
    assert row.sample_id == hashlib.sha256(b"Maze\0Maze/a.parquet\0" + b"0").hexdigest()[:24]
    assert row.ids["group_id"] == hashlib.sha256(b"Maze\0" + wording + picture).hexdigest()
    assert row.ids["images_group_id"] == hashlib.sha256(b"Maze\0" + picture).hexdigest()


def test_a_question_without_pictures_is_its_own_unit(tmp_path):
    first, second = judged(tmp_path, zebra_row(1, problem=0), zebra_row(2, problem=0))
    assert first.ids["images_group_id"] == first.ids["group_id"] != second.ids["images_group_id"]


def test_role_and_order_follow_the_text_not_the_columns(tmp_path):
    same = png(size=(30, 20))
    trace = DRAWN + reference("problem_image_2")
    (row,) = judged(tmp_path, zebra_row(problem=[same, same], question=SHOWN, trace=trace))
    pairs = zip(row.conversation.media, row.conversation.image_roles, strict=True)
    assert [(image.key, role, image.width, image.height) for image, role in pairs] == [
        ("problem_image_1", "observation", 30, 20),
        ("reasoning_image_1", "generated_state", 64, 64),
        ("problem_image_2", "generated_state", 30, 20),
    ]
    assert all(image.pixels_sha256 for image in row.conversation.media)


def test_one_picture_in_two_formats_has_one_pixel_digest(tmp_path):
    again = saved(Image.open(io.BytesIO(png(1))), "BMP")
    (row,) = judged(tmp_path, zebra_row(problem=[png(1), again, png(2)]))
    first, second, third, _ = row.conversation.media
    assert first.sha256 != second.sha256
    assert first.pixels_sha256 == second.pixels_sha256 != third.pixels_sha256


def test_a_shard_without_rows_is_fine(tmp_path):
    assert judged(tmp_path) == []


def test_a_bug_is_not_recorded_as_a_reject(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_on_white", lambda image: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        judged(tmp_path, zebra_row())
