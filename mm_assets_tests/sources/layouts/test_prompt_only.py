"""Which rows may lack a reply, and what is kept of their other fields."""

import datasets
import pytest

from mm_assets.errors import ShardError
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.corpus import write_rows
from mm_assets_tests.kit.validation import open_source, reasons, results, spoken

ASKED = [("user", "q")]
ANSWERED = {"prompt": "q", "answer": "a"}


@pytest.mark.parametrize(
    ("row", "settings", "in_training"),
    [
        (said("q"), {}, "nothing_to_learn"),
        (said("q", None), {}, "empty_text"),
        ({"prompt": "q", "answer": ""}, {}, "empty_text"),
        ({"prompt": "q", "answers": []}, {}, "empty_text"),
        ({"texts": [{"user": "q", "assistant": None}]}, {}, "empty_text"),
        ({"prompt": "q", "chosen": None, "rejected": None}, {}, "empty_text"),
        ({"prompt": "q", "box": None}, {"reply_template": "At {{ box }}"}, "unfilled_template"),
    ],
)
def test_only_a_held_out_row_may_lack_its_reply(read, row, settings, in_training):
    assert spoken(read(row, name="val.jsonl", **settings)) == [ASKED]
    assert spoken(read(row, name="train.jsonl", **settings)) == [in_training]
    assert spoken(read(row, name="val.jsonl", source_splits=False, **settings)) == [in_training]


def test_other_held_out_rows_are_read_as_any_are(read):
    off = said("q", "a")
    off["messages"][1]["loss"] = False
    found = read(said("q", "a", "r"), off, said("q", "", "r"), said(""), name="test.jsonl")
    assert [one.taught for one in found[0].conversation.messages] == [False, True, False]
    assert reasons(found[1:]) == ["nothing_to_learn", "empty_text", "empty_text"]


def test_a_source_of_prompts_keeps_every_other_field_with_its_type(read):
    fields = {"solution": "4", "n": 4, "x": 4.0, "ok": True, "cases": [{"in": "x" * 20_000}]}
    (found,) = read({"prompt": "<image>q", "image": "1.png", **fields})
    assert spoken([found]) == [[("user", 0, "q")]]
    assert repr(found.conversation.metadata) == repr(fields)
    assert found.conversation.warnings == ("no_reply",)


def test_a_class_label_is_its_number_as_in_trl(tmp_path):
    rows = datasets.Dataset.from_dict({"prompt": ["q"], "kind": [1], "kinds": [[1, 0]]})
    names = datasets.ClassLabel(names=["cat", "dog"])
    rows = rows.cast_column("kind", names).cast_column("kinds", datasets.List(names))
    rows.to_parquet(tmp_path / "a.parquet")
    assert results(tmp_path)[0].conversation.metadata == {"kind": 1, "kinds": [1, 0]}


def test_the_setting_keeps_an_answer_for_scoring(read):
    mapped = {"prompt": said("Say: q")["messages"], "question": "q", "answer": 7}
    found = read(mapped, said("q", answer=1), said("q", "a"), layout="prompt_only")
    assert spoken(found) == [[("user", "Say: q")], ASKED, "invalid_message"]
    assert found[0].conversation.metadata == {"question": "q", "answer": 7}
    assert found[0].conversation.warnings == ()
    assert reasons(read({"prompt": "q", "context": "c"}, layout="prompt_only")) == ["unread_field"]


def test_a_reply_far_into_a_file_makes_the_rows_before_it_rejects(read):
    assert reasons(read(*[{"prompt": "q"}] * 150, ANSWERED)) == ["empty_text"] * 150 + [None]


def test_a_file_of_prompts_is_not_read_beside_files_to_train_on(tmp_path):
    prompts = [{"prompt": "q", "solution": "a"}]
    write_rows(tmp_path / "a.jsonl", [ANSWERED])
    write_rows(tmp_path / "notes.json", prompts)
    write_rows(tmp_path / "test.json", prompts)
    assert spoken(results(tmp_path)) == [[*ASKED, ("assistant", "a")], ASKED]
    (source := open_source(tmp_path)).shards()
    assert source.skipped_rows() == {"notes.json": ("default", 1)}
    write_rows(tmp_path / "b.jsonl", prompts)
    with pytest.raises(ShardError, match=r"b\.jsonl has prompts and no field of replies"):
        results(tmp_path)


def test_prompts_to_train_on_may_lie_beside_held_out_answers(tmp_path):
    write_rows(tmp_path / "test.jsonl", [ANSWERED])
    write_rows(tmp_path / "train.json", [{"prompt": "q"}])
    assert spoken(results(tmp_path)) == [[*ASKED, ("assistant", "a")], ASKED]


def test_boxes_and_reasoning_are_kept_for_scoring_and_are_not_in_the_prompt(read):
    fields = {"bbox": [1, 2, 3, 4], "annotations": [{"box": [5, 6]}], "reasoning_content": "So."}
    found = read({"prompt": "q", **fields}, layout="prompt_only")
    assert spoken(found) == [ASKED]
    assert found[0].conversation.metadata == fields
