"""Rows with a prompt and no reply, through whole builds."""

import pytest
from transformers import AutoProcessor, Trainer
from trl import DPOTrainer, SFTTrainer

from mm_assets import open_cache
from mm_assets.errors import SettingsError
from mm_assets.lineage.audit import audit
from mm_assets.sources.identity import sample_id
from mm_assets_tests.cli.test_ordinary_data import run
from mm_assets_tests.kit.chats import Chats, said, stock, warnings_of
from mm_assets_tests.kit.pages import Browser, Page, words
from mm_assets_tests.kit.trainers import from_cache

HELD_OUT = [
    said("<image>What is this?", image="0.png"),
    said("Hi.", "Hello.", "<image>And this?", "", image="1.png"),
    *(said(f"Count to {number}.") for number in range(4)),
    said("Answered?", "Yes."),
]


def write(folder):
    rows = [said("<image>Who?", "Kane.", image="2.png"), said("Lost its reply?")]
    return Chats(folder).write("train.jsonl", rows).write("test.jsonl", HELD_OUT)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    chats = write(tmp_path_factory.mktemp("prompts"))
    chats.cache(teacher_model=chats.model, reference_model=chats.model)
    return chats


def test_a_held_out_prompt_has_the_ids_of_inference_and_no_label(chats):
    cache, processor = open_cache(chats.store, "test"), AutoProcessor.from_pretrained(chats.model)
    asked = [
        [("user", chats.picture("0.png"), "What is this?")],
        [("user", "Hi."), ("assistant", "Hello."), ("user", chats.picture("1.png"), "And this?")],
        *([("user", f"Count to {number}.")] for number in range(4)),
    ]
    for item, messages in zip(cache, asked, strict=False):
        ids = stock(processor, messages, add_generation_prompt=True)["input_ids"][0]
        assert item["input_ids"].tolist() == ids.tolist()
        assert set(item["labels"].tolist()) == {-100}
        assert (item["reply_spans"], item["prefix_length"]) == ([], len(ids))
        assert item["taught_messages"] == [False] * len(messages)
        assert len(item["extras"]["teacher_ids"]) == len(item["extras"]["reference_logprobs"]) == 0
    assert len(cache) == 7
    assert cache.rejects[["shard", "reason"]].values.tolist() == [
        ["train.jsonl", "nothing_to_learn"]
    ]
    assert warnings_of(chats.result)["no_reply"] == 6


def test_audit_show_and_the_report_take_them(chats):
    assert audit(str(chats.store), deep=True, drift=False).faults == ()
    item = open_cache(chats.store, "test")[0]
    shown = run("show", item["sample_id"], "--store", chats.store).stdout
    assert "What is this?<|im_end|>\n<|im_start|>assistant" in shown
    assert "⟦" not in shown.partition("<|im_start|>")[2]
    assert "What is this?" in words(Page(chats).root)


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer, DPOTrainer])
def test_a_trainer_that_needs_labels_refuses_them(chats, kind):
    refusal = f"{kind.__name__} needs replies, and 6 of 8 .* such as test.jsonl, row 0"
    with pytest.raises(SettingsError, match=refusal):
        from_cache(kind, chats)


def test_no_loss_is_worked_out_over_them(chats):
    trainer = from_cache(Trainer, chats, {"train_dataset": open_cache(chats.store, "train")})
    held_out = open_cache(chats.store, "test")
    with pytest.raises(SettingsError, match="6 of 7 samples are prompts"):
        trainer.evaluate(held_out)
    assert trainer.evaluate(held_out.select([6]))["eval_loss"] > 0


def test_they_are_rejects_again_once_names_hold_nothing_out(tmp_path):
    chats = write(tmp_path)
    assert len(chats.cache()) == 8
    assert len(chats.cache(where="supervised_tokens > 0")) == 2
    cache = chats.cache(where="", source_splits=False, max_reject_fraction=1)
    assert (len(cache), len(cache.rejects), chats.result["images_encoded"]) == (2, 7, 0)


def test_equal_prompts_with_other_solutions_are_no_duplicates(tmp_path):
    rows = [{"prompt": "Name a prime.", "solution": one} for one in "232"]
    chats = Chats(tmp_path).write("a.jsonl", rows).write("b.jsonl", rows[1:2])
    answered = [said("Name a prime.", "5", note=note) for note in "ab"]
    cache = chats.write("test.jsonl", answered).cache(drop_duplicates=True)
    kept = [item["metadata"] for item in cache]
    assert kept == [{"solution": "2"}, {"solution": "3"}, {"note": "a"}]
    assert chats.result["left_out"] == {"duplicate": 3}

    def shown(shard, row):
        return words(Browser(chats).get(f"/current/rows/{sample_id('default', shard, row)}"))

    assert "Repeats a.jsonl, row 1" in shown("b.jsonl", 0)
    assert "Repeats a.jsonl, row 0" in shown("a.jsonl", 2)
    assert "Repeats test.jsonl, row 0" in shown("test.jsonl", 1)
    assert "Same content" not in shown("a.jsonl", 1)
    assert "Repeats a.jsonl, row 1" in words(Page(chats).root)
