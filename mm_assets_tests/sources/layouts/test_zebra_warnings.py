import pytest

from mm_assets.sources.validation import ValidRow
from mm_assets_tests.kit.corpus import reference, write_lines, write_shard, zebra_row
from mm_assets_tests.kit.validation import results

SHOWN, DRAWN = reference("problem_image_1"), reference("reasoning_image_1")
UNSEEN, STRAY = "unreferenced_picture", "stray_marker"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ()),
        ({"question": "<image> What is it?"}, (UNSEEN, STRAY)),
        ({"question": "<image> What is it?", "problem": 0}, (STRAY,)),
        ({"question": "<image_start>problem_image_1<image_end>"}, (UNSEEN, STRAY)),
        (
            {"question": SHOWN, "problem": [zebra_row()["problem_image_1"]["bytes"], b"?"]},
            (UNSEEN,),
        ),
        ({"question": "No picture.", "problem": [b""]}, ()),
        ({"question": f"Is SVG's <image> in {SHOWN}?"}, ()),
        ({"question": "Look below.", "trace": SHOWN + DRAWN}, ()),
        ({"trace": f"{DRAWN} <image_start>[reasoning_image_2]"}, (STRAY,)),
        ({"trace": DRAWN, "reasoning": 2}, ()),
    ],
)
@pytest.mark.parametrize(("write", "name"), [(write_shard, "a.parquet"), (write_lines, "a.jsonl")])
def test_a_row_whose_picture_misses_its_text_is_accepted_with_a_warning(
    tmp_path, write, name, changes, expected
):
    (row,) = results(write(tmp_path / name, [zebra_row(**changes)]))
    assert row.conversation.warnings == expected


@pytest.mark.slow
def test_real_rows_raise_no_warning(conformance):
    found = results(conformance / "real/source", overlay=str(conformance / "real/overlay"))
    assert {row.conversation.warnings for row in found if isinstance(row, ValidRow)} == {()}
