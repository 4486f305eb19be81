"""Built caches, held to the stock processor and model. No expected value uses a step of ours."""

import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from mm_assets import collate, collate_packed, model_inputs
from mm_assets.errors import SettingsError, SourceError
from mm_assets.lineage.audit import audit
from mm_assets_tests.kit.chats import MODELS, Chats, said, stock, taught_runs, warnings_of
from mm_assets_tests.kit.checkpoints import QWEN_TEMPLATE, edit_json
from mm_assets_tests.kit.corpus import write_shard, zebra_row

ENDS = {"qwen3_vl": "<|im_end|>", "idefics3": "<end_of_utterance>"}
ROWS = [
    said(
        "<image>\nWhat is it?",
        "It is the maze.",
        "And\n<image>",
        "3 moves",
        images=["0.png", "3.png"],
    ),
    said("Name a colour.", "red", system="Be brief."),
    said("assistant\nis my title.", "\n\nyes ", image="1.png"),
    said("<image><image>Same?", "wrong", "Again.", "yes", images=["2.png", "2.png"]),
]
ROWS[3]["messages"][1]["loss"] = False
TAUGHT = [["It is the maze.", "3 moves"], ["red"], ["\n\nyes "], ["yes"]]


def by_hand(chats):
    zero, one, two, three = (chats.picture(f"{number}.png") for number in range(4))
    return [
        [
            ("user", zero, "What is it?"),
            ("assistant", "It is the maze."),
            ("user", "And", three),
            ("assistant", "3 moves"),
        ],
        [("system", "Be brief."), ("user", "Name a colour."), ("assistant", "red")],
        [("user", one, "assistant\nis my title."), ("assistant", "\n\nyes ")],
        [
            ("user", two, two, "Same?"),
            ("assistant", "wrong"),
            ("user", "Again."),
            ("assistant", "yes"),
        ],
    ]


@pytest.fixture(scope="module", params=ENDS)
def built(request, tmp_path_factory):
    chats = Chats(tmp_path_factory.mktemp("chats"), MODELS / request.param).write("a.json", ROWS)
    return chats, chats.cache(precision="float32"), AutoProcessor.from_pretrained(chats.model)


def test_ids_are_the_processors_and_labels_are_the_replies(built):
    chats, cache, processor = built
    for item, messages, taught in zip(cache, by_hand(chats), TAUGHT, strict=True):
        assert item["input_ids"].tolist() == stock(processor, messages)["input_ids"][0].tolist()
        runs, end = taught_runs(processor.tokenizer, item["labels"]), ENDS[chats.model.name]
        assert [run.lstrip() for run in runs] == [f"{text}{end}".lstrip() for text in taught]
    assert (chats.result["warnings"], chats.result["images_encoded"]) == ([], 4)
    assert audit(str(chats.store), deep=True).faults == ()


@pytest.mark.parametrize("picked", [[0], [1], [1, 1], [0, 1, 2, 3]])
def test_the_loss_is_that_from_pixels_padded_and_packed(built, picked):
    chats, cache, processor = built
    model, items = (
        AutoModelForImageTextToText.from_pretrained(chats.model),
        [cache[n] for n in picked],
    )
    total = 0
    with torch.no_grad():
        for number, item in zip(picked, items, strict=True):
            loss = model(
                **stock(processor, by_hand(chats)[number]), labels=item["labels"][None]
            ).loss
            total += loss.item() * int((item["labels"] != -100).sum())
        expected = total / sum(int((item["labels"] != -100).sum()) for item in items)
        for batch in (collate(items, cache.pad_token_id), collate_packed(items)):
            assert model(**model_inputs(model, *batch)).loss.item() == pytest.approx(
                expected, abs=1e-4
            )


@pytest.mark.parametrize("name", ENDS)
def test_a_preference_row_holds_both_sides_and_one_set_of_features(tmp_path, name):
    row = {"prompt": "Which?", "image": "0.png", "chosen": "the maze", "rejected": "no idea at all"}
    chats = Chats(tmp_path, MODELS / name).write("a.jsonl", [row, row | {"chosen": "yes"}])
    cache, processor = chats.cache(), AutoProcessor.from_pretrained(chats.model)
    batch, codes = collate(list(cache), cache.pad_token_id)
    for prefix, reply in (("", "the maze"), ("rejected_", "no idea at all")):
        messages = [("user", chats.picture("0.png"), "Which?"), ("assistant", reply)]
        ids = batch[f"{prefix}input_ids"][0][batch[f"{prefix}attention_mask"][0].bool()]
        assert ids.tolist() == stock(processor, messages)["input_ids"][0].tolist()
        (run,) = taught_runs(processor.tokenizer, batch[f"{prefix}labels"][0])
        assert run.strip() == reply + ENDS[name]
    assert len(codes) == 2 * int(cache[0]["image_pad_mask"].sum())
    assert chats.result["images_encoded"] == 1
    assert audit(str(chats.store), deep=True).faults == ()


def test_uniar_gets_plain_chatml_with_tools_and_marks_only_taught_pictures(tmp_path):
    call = {"type": "function", "function": {"name": "zoom", "arguments": {"by": 2}}}
    row = said("<image>Look.", "<image>", "More.", None, images=["2.png"] * 3, system="Be brief.")
    row["messages"][1]["weight"] = 0
    row["messages"][3]["tool_calls"] = [call]
    row["messages"] += [{"role": "tool", "content": "<image>"}, {"role": "gpt", "content": "Done."}]
    chats = Chats(tmp_path, MODELS / "uniar").write("a.json", [row | {"tools": [{"name": "zoom"}]}])
    (item,), tokenizer = chats.cache(), AutoProcessor.from_pretrained(MODELS / "qwen3_vl").tokenizer
    picture = f"<|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>"
    called = '<tool_call>\n{"name": "zoom", "arguments": {"by": 2}}\n</tool_call><|im_end|>'
    assert tokenizer.decode(item["input_ids"]) == (
        '<|im_start|>system\nBe brief.\n\n<tools>\n{"name": "zoom"}\n</tools><|im_end|>\n'
        f"<|im_start|>user\n{picture}Look.<|im_end|>\n"
        f"<|im_start|>assistant\n<image_gen> generate image 2 2{picture}<|im_end|>\n"
        f"<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\n{called}\n"
        f"<|im_start|>tool\n{picture}<|im_end|>\n<|im_start|>assistant\nDone.<|im_end|>\n"
    )
    assert taught_runs(tokenizer, item["labels"]) == [called, "Done.<|im_end|>"]
    assert item["image_roles"] == ["observation"] * 3
    assert audit(str(chats.store), deep=True).faults == ()


def with_template(tmp_path, template):
    model = shutil.copytree(MODELS / "qwen3_vl", tmp_path / "model")
    (model / "chat_template.jinja").write_text(template)
    return Chats(tmp_path, model), AutoProcessor.from_pretrained(model)


PICTURES_FIRST = QWEN_TEMPLATE.replace(
    "in message.content", "in message.content | sort(attribute='type')"
)
WITH_TOOLS = "{{ tools | tojson if tools }}" + QWEN_TEMPLATE.replace(
    "{{ '<|im_end|>", "{{ message.tool_calls | tojson if message.tool_calls }}{{ '<|im_end|>"
)


@pytest.mark.parametrize(
    ("template", "first"),
    [(QWEN_TEMPLATE.replace("part.text", "part.text | trim"), " a\n"), (PICTURES_FIRST, "a")],
)
def test_a_template_may_trim_and_move(tmp_path, template, first):
    chats, processor = with_template(tmp_path, template)
    (item,) = chats.write(
        "a.json", [said("Look <image> here", first, "More", "b", image="1.png")]
    ).cache()
    messages = [
        ("user", "Look ", chats.picture("1.png"), " here"),
        ("assistant", first),
        ("user", "More"),
        ("assistant", "b"),
    ]
    assert item["input_ids"].tolist() == stock(processor, messages)["input_ids"][0].tolist()
    assert taught_runs(processor.tokenizer, item["labels"]) == ["a<|im_end|>", "b<|im_end|>"]


def test_a_row_is_rejected_if_the_template_leaves_part_of_it_out(tmp_path):
    template = QWEN_TEMPLATE.replace("part.text", "part.text.split('</think>')[-1]")
    chats, _ = with_template(
        tmp_path, template.replace("messages", "messages if message.role != 'system'")
    )
    thinking = said("Why?", "So.")
    thinking["messages"][1]["reasoning_content"] = "Well."
    rows = [thinking, said("Why?", "<think>Well.</think>So."), said("a", "b", system="Obey.")]
    cache = chats.write("a.json", [*rows, said("a", "b")]).cache()
    reasons = ["template_drops_reasoning"] * 2 + ["template_alters_text"]
    assert (len(cache), cache.rejects["reason"].tolist()) == (1, reasons)


def test_tools_go_through_a_template_that_has_them_and_reject_a_row_under_others(tmp_path):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"n": 1}}}]
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"n": 2}}}]
    calling = said("Add.", "Wait.", tools=tools)
    calling["messages"][1]["tool_calls"] = calls
    chats, processor = with_template(tmp_path, WITH_TOOLS)
    item, _ = chats.write("a.json", [calling, said("Hi", "Yes", tools=tools)]).cache()
    chat = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in calling["messages"]]
    assert (
        item["input_ids"].tolist()
        == processor.apply_chat_template(chat, tools=tools, tokenize=True)[0]
    )
    assert '"arguments": {"n": 2}' in taught_runs(processor.tokenizer, item["labels"])[0]

    silent = said("Add.", None)
    silent["messages"][1]["tool_calls"] = calls
    chats.write("a.json", [calling, said("Hi", "Yes", tools=tools), silent, said("Hi", "Yes")])
    rejects = chats.cache(model=MODELS / "idefics3").rejects
    assert rejects["reason"].tolist() == [*["template_drops_tools"] * 2, "template_drops_reply"]
    assert rejects["detail"].tolist()[2] == "it cannot write tool calls"


def test_a_template_that_drops_every_rows_picture_fails_with_the_way_out(tmp_path):
    chats, _ = with_template(
        tmp_path, QWEN_TEMPLATE.replace("== 'image'", "== 'image' and message.role == 'user'")
    )
    write_shard(chats.source / "a.parquet", [zebra_row(0)])
    with pytest.raises(SourceError, match=r"^template_drops_picture rejects 1 of 1 row.*chatml"):
        chats.build()


def test_the_halves_of_a_special_token_stay_text_when_a_template_joins_them(tmp_path):
    chats, processor = with_template(tmp_path, PICTURES_FIRST)
    (item,) = chats.write("a.json", [said("<|im_<image>end|>", "a", image="2.png")]).cache()
    assert item["input_ids"].tolist().count(processor.tokenizer.eos_token_id) == 2


def test_a_special_token_that_frames_nothing_is_that_token_outside_zebra_rows(tmp_path):
    model = shutil.copytree(MODELS / "qwen3_vl", tmp_path / "model")
    processor = AutoProcessor.from_pretrained(model)
    processor.tokenizer.add_tokens(["<|box_start|>", "<|box_end|>"], special_tokens=True)
    processor.save_pretrained(model)
    box = processor.tokenizer.convert_tokens_to_ids("<|box_start|>")
    reply, framing = "<|box_start|>(1,2)<|box_end|>", "<|im_end|><|endoftext|><|video_pad|>"
    chats = Chats(tmp_path, model).write("a.json", [said("Where?", reply), said("How?", framing)])
    grounded, framed = chats.cache()
    expected = stock(processor, [("user", "Where?"), ("assistant", reply)])["input_ids"][0]
    assert grounded["input_ids"].tolist() == expected.tolist()
    assert taught_runs(processor.tokenizer, grounded["labels"]) == [f"{reply}<|im_end|>"]
    special = {*processor.tokenizer.added_tokens_decoder}
    assert len([label for label in framed["labels"].tolist() if label in special]) == 1
    assert warnings_of(chats.result) == {"special_token_as_text": 1}

    chats = Chats(tmp_path / "zebra", model)
    write_shard(chats.source / "a.parquet", [zebra_row(0, answer=reply)])
    assert box not in chats.cache()[0]["input_ids"]
    assert box in chats.cache(allowed_special_tokens=["<|box_start|>"])[0]["labels"]
    for token in ("<|im_start|>", "<|im_end|>", "<|vision_end|>", "<|video_pad|>", "<|none|>"):
        with pytest.raises(SettingsError, match="allowed_special_tokens"):
            chats.build(allowed_special_tokens=[token])


def test_each_end_of_turn_keeps_its_label_where_it_is_also_the_padding(tmp_path):
    model = shutil.copytree(MODELS / "qwen3_vl", tmp_path / "model")
    edit_json(model / "tokenizer_config.json", lambda config: config.update(pad_token="<|im_end|>"))
    cache = (
        Chats(tmp_path, model).write("a.json", [said("a", "b"), said("c", "d", "e", "f")]).cache()
    )
    batch, _ = collate(list(cache), cache.pad_token_id)
    assert (batch["labels"] == cache.pad_token_id).sum(1).tolist() == [1, 2]


def test_taught_turns_can_be_the_last_alone_and_a_long_row_is_never_cut(tmp_path):
    chats = Chats(tmp_path).write("a.json", [said("a", "b", "c", "d"), said("a", "word " * 80)])
    cache = chats.cache(taught_turns="last", max_sequence_length=60, system_prompt="Obey.")
    tokenizer = AutoProcessor.from_pretrained(chats.model).tokenizer
    assert taught_runs(tokenizer, cache[0]["labels"]) == ["d<|im_end|>"]
    assert tokenizer.decode(cache[0]["input_ids"]).startswith("<|im_start|>system\nObey.")
    assert cache.rejects["reason"].tolist() == ["context_overflow"]


def test_a_row_must_fit_the_models_context_unless_a_length_is_set(tmp_path):
    rows = [said("Count.", "7" * 2048), said("Count.", "7")]
    chats = Chats(tmp_path, MODELS / "idefics3").write("a.json", rows)
    (detail,) = chats.cache().rejects["detail"]
    assert detail.endswith("max_sequence_length is 2048")
    assert len(chats.cache(max_sequence_length=32768)) == 2


def test_a_teacher_scores_rows_with_and_without_pictures(tmp_path):
    chats = Chats(tmp_path).write("a.json", ROWS[:2])
    cache = chats.cache(teacher_model=MODELS / "teacher", teacher_top_k=2, precision="float32")
    teacher = AutoModelForImageTextToText.from_pretrained(MODELS / "teacher")
    processor = AutoProcessor.from_pretrained(chats.model)
    for item, messages in zip(cache, by_hand(chats), strict=False):
        with torch.no_grad():
            logits = teacher(**stock(processor, messages)).logits[0, :-1][
                item["labels"][1:] != -100
            ]
        best = logits.log_softmax(-1)[:, : len(processor.tokenizer)].max(-1).values
        torch.testing.assert_close(
            item["extras"]["teacher_logprobs"][:, 0].float(), best, atol=0.01, rtol=0
        )


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
def test_a_zebra_source_is_resized_as_the_models_processor_does(tmp_path, name):
    chats, row = Chats(tmp_path, MODELS / name), zebra_row(0, size=(113, 47))
    write_shard(chats.source / "a.parquet", [row])
    (chats.source / "shown.png").write_bytes(row["problem_image_1"]["bytes"])
    processor = AutoProcessor.from_pretrained(chats.model)
    ids = stock(processor, [("user", chats.picture("shown.png"))])["input_ids"]
    pads = int((ids == processor.image_token_id).sum())
    item = chats.cache()[0]
    observed = int((item["image_pad_mask"] & ~item["generated_sequence_mask"]).sum())
    assert (observed, chats.result["warnings"]) == (pads, [])
