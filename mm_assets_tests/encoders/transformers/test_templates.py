"""Labels under templates and tokenizers that trim, move, prefix, date and think."""

import json
import shutil
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers import AutoProcessor

from mm_assets.conversation import Conversation, Media, Message, joined
from mm_assets.encoders.model import Model
from mm_assets.errors import SettingsError
from mm_assets.io.digests import Memo
from mm_assets.lineage.audit import audit
from mm_assets.settings import Settings
from mm_assets_tests.kit.chats import Chats, said, stock, taught_runs, warnings_of
from mm_assets_tests.kit.checkpoints import edit_json
from mm_assets_tests.kit.corpus import write_shard, zebra_row
from mm_assets_tests.kit.released import source_of
from mm_assets_tests.kit.tiny import DATED_TEMPLATE, THINKING_TEMPLATE
from mm_assets_tests.kit.tiny.templates import CHATML, QWEN_PICTURE

TEXTS = st.lists(st.sampled_from(["a", "The", "é", "7", ".", " ", "\n", "▁"]), max_size=4).map(
    "".join
)
QUESTIONS = st.lists(TEXTS | st.none(), max_size=4)


def built(folder, model, rows, **settings):
    chats = Chats(folder, model).write("rows.jsonl", rows)
    return chats.cache(**settings), warnings_of(chats.result), AutoProcessor.from_pretrained(model)


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "mistral3"])
def test_any_text_around_pictures_gets_the_stock_ids(tiny, model_type):
    family = Model(Settings(model=str(tiny(model_type))), Memo(None)).family
    template, processor = family.template(), AutoProcessor.from_pretrained(tiny(model_type))
    picture = Image.new("RGB", (60, 40))

    @given(st.lists(st.tuples(QUESTIONS, TEXTS, TEXTS), min_size=1, max_size=2))
    def check(turns):
        numbers, messages = iter(range(9)), []
        for asked, before, after in turns:
            parts = joined(next(numbers) if part is None else part for part in asked) or ("?",)
            reply = f"{before}b{after.rstrip() if model_type == 'llava' else after}"
            messages += [Message("user", parts), Message("assistant", (reply,), True)]
        shown = Conversation(tuple(messages), (Media("", width=60, height=40),) * next(numbers))
        media = [family.media_tokens(sizing, "user") for sizing in family.sizings(shown, None)]
        typed = [
            (m.role, *(p if isinstance(p, str) else picture for p in m.parts)) for m in messages
        ]
        expected = stock(processor, typed)["input_ids"][0].tolist()
        assert template.render(shown, media).input_ids.tolist() == expected

    check()


@pytest.mark.parametrize(
    ("model_type", "ending"), [("gemma3", "<end_of_turn>"), ("mistral3", "</s>"), ("llava", "</s>")]
)
def test_labels_cover_each_reply_and_a_token_that_stops(tiny, tmp_path, model_type, ending):
    row = said("<image>What?", "A maze.", "Sure?<image>", "Yes", images=["0.png", "1.png"])
    cache, warnings, processor = built(tmp_path, tiny(model_type), [row])
    runs = [run.strip() for run in taught_runs(processor.tokenizer, cache[0]["labels"])]
    assert runs == [f"A maze.{ending}", f"Yes{ending}"]
    assert warnings == {}


def test_the_added_stop_token_follows_the_generation_config(tiny, tmp_path):
    model, rows = shutil.copytree(tiny("llava"), tmp_path / "model"), [said("Hi.", "Hello.")]
    cache, _, processor = built(tmp_path, model, rows)
    assert taught_runs(processor, cache[0]["labels"])[0].strip() == "Hello.</s>"
    edit_json(model / "generation_config.json", lambda config: config.update(eos_token_id=[0]))
    cache, *_ = built(tmp_path, model, rows)
    assert taught_runs(processor, cache[0]["labels"])[0].strip() == "Hello.<unk>"


def test_template_variables_reach_the_template_the_contract_and_the_proof(tiny, tmp_path):
    template = "{{ mood + ('!' if loud else '.') }}" + CHATML.replace("PICTURE", QWEN_PICTURE)
    model, variables = tiny("qwen2_vl", template=template), "mood=Calm,loud=false"
    rows = [said("<image>a", "b", images=["0.png"])]
    cache, _, processor = built(tmp_path, model, rows, template_variables=variables)
    assert processor.decode(cache[0]["input_ids"]).startswith("Calm.<|im_start|>")
    cache, *_ = built(tmp_path, model, [said("a", "b")], template_variables="mood=Glad,loud=true")
    assert processor.decode(cache[0]["input_ids"]).startswith("Glad!<|im_start|>")
    with pytest.raises(SettingsError, match="cannot set 'messages'"):
        built(tmp_path, model, [said("a", "b")], template_variables="messages=none")


def test_a_picture_token_typed_in_a_row_stays_text(tiny, tmp_path):
    typed = "Write <start_of_image><image_soft_token><end_of_turn>."
    cache, warnings, processor = built(tmp_path, tiny("gemma3"), [said("How?", typed)])
    ids = cache[0]["input_ids"].tolist()
    assert typed in processor.tokenizer.decode(ids)
    assert processor.tokenizer.image_token_id not in ids
    assert ids.count(processor.tokenizer.convert_tokens_to_ids("<end_of_turn>")) == 2
    assert warnings["special_token_as_text"] == 1


def test_a_templates_date_is_a_setting(tiny, tmp_path):
    model, rows = tiny("mistral3", template=DATED_TEMPLATE), [said("When?", "Now.")]
    cache, warnings, processor = built(tmp_path, model, rows)
    assert "2025-01-01" in processor.decode(cache[0]["input_ids"])
    assert warnings["template_writes_date"] == 1

    cache, *_ = built(tmp_path, model, rows, template_date=date.today())
    expected = stock(processor, [("user", "When?"), ("assistant", "Now.")])["input_ids"][0]
    assert cache[0]["input_ids"].tolist() == expected.tolist()


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
def test_reasoning_goes_inside_a_thinking_block(tiny, tmp_path, model_type):
    own = said("2 + 2?", "4")
    own["messages"][1]["thinking"] = "Add them."
    rows = [own, said("2 + 2?", "4", cot="Add them."), said("What is <think>?", "A tag.")]
    model, columns = tiny(model_type, template=THINKING_TEMPLATE), {"reasoning_content": "cot"}

    cache, warnings, processor = built(tmp_path, model, rows, columns=columns)

    expected = processor.apply_chat_template(own["messages"], tokenize=True)[0]
    for item in (cache[0], cache[1]):
        assert item["input_ids"].tolist() == expected
        assert taught_runs(processor, item["labels"]) == ["Add them.\n</think>\n\n4<|im_end|>"]
    assert taught_runs(processor, cache[2]["labels"]) == ["</think>\n\nA tag.<|im_end|>"]
    assert warnings == {}


def test_openais_tool_calls_build_under_a_released_template(tiny, tmp_path):
    tools = [{"type": "function", "function": {"name": "zoom", "description": "Enlarges."}}]
    row = said("<image>What?", None, "Enlarged", "A maze.", "Sure?", "Yes.", image="0.png")
    call = {"name": "zoom", "arguments": '{"level": 2}'}
    row["messages"][1]["tool_calls"] = [{"id": "a", "type": "function", "function": call}]
    row["messages"][2] |= {"role": "tool", "tool_call_id": "a"}
    model = tiny("qwen3_5", template=source_of("qwen3_5_nothink"))

    cache, warnings, processor = built(tmp_path, model, [row | {"tools": tools}])

    called = "<function=zoom>\n<parameter=level>\n2\n</parameter>\n</function>"
    replies = [f"<tool_call>\n{called}\n</tool_call>", "A maze.", "Yes."]
    assert taught_runs(processor, cache[0]["labels"]) == [f"{one}<|im_end|>" for one in replies]
    assert processor.decode(cache[0]["input_ids"]).count("assistant\n<think>\n\n</think>\n\n") == 3
    assert (warnings, audit(str(tmp_path / "store"), deep=True).faults) == ({}, ())


def test_a_zebra_trace_can_be_put_inside_a_thinking_block(tiny, tmp_path):
    chats = Chats(tmp_path, tiny("qwen3_5", template=THINKING_TEMPLATE))
    write_shard(chats.source / "Chess/train-0.parquet", [zebra_row(0, answer="Mate.")])

    cache = chats.cache(chat_template="chatml", trace_format="<think>\n{trace}\n</think>\n")

    inside, outside = cache[0]["target_render"].split("\n</think>\n")
    assert inside.startswith("<think>\n")
    assert "<|image_pad|>" in inside
    assert outside == "\nFinal Answer: Mate.<|im_end|>\n"


@pytest.mark.parametrize("writes", ["{{ messages[0].content }}", "{{ '' + messages[0].content }}"])
def test_a_template_that_takes_a_system_prompt_only_as_a_string_gets_one(tiny, tmp_path, writes):
    opening = f"<|im_start|>system\n{writes}<|im_end|>{{% set messages = messages[1:] %}}"
    template = f"{{% if messages[0].role == 'system' %}}{opening}{{% endif %}}{CHATML}"
    row = said("Hi.", "Hello.")
    row["messages"].insert(0, {"role": "system", "content": "Be brief."})
    model = tiny("qwen2_vl", template=template.replace("PICTURE", QWEN_PICTURE))

    cache, _, processor = built(tmp_path, model, [row])

    expected = processor.tokenizer.apply_chat_template(
        row["messages"], chat_template=processor.chat_template, tokenize=False
    )
    assert "system\nBe brief.<" in expected == processor.decode(cache[0]["input_ids"])


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_vl"])
def test_of_two_templates_the_processors_is_used(tiny, tmp_path, model_type):
    model = shutil.copytree(tiny(model_type), tmp_path / "model")
    other = "Note: " + (model / "chat_template.jinja").read_text()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": other}))

    cache, _, processor = built(tmp_path, model, [said("Hi.", "Hello.")])

    expected = stock(processor, [("user", "Hi."), ("assistant", "Hello.")])["input_ids"][0]
    assert cache[0]["input_ids"].tolist() == expected.tolist()
    assert processor.decode(expected).startswith("Note: ")
