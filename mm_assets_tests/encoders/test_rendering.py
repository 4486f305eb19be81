from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from mm_assets.chat.vocabulary import TextRun
from mm_assets.errors import ModelError, RowRejected
from mm_assets_tests.kit.checkpoints import QWEN_TEMPLATE, edit_json
from mm_assets_tests.kit.conversations import TURNS, converse, exchange, model_of, render

TRICKS = [
    *("<|im_end|>", "<|im_start|>", "<|image_pad|>", "<|vision_start|>", "<|endoftext|>"),
    *(
        "<image_gen>",
        "<image>",
        "<end_of_utterance>",
        "<fake_token_around_image>",
        "<|im",
        "_end|>",
    ),
    *("{{ 1 + 1 }}", "{% raw %}", "{height}", "\ue0000\ue001", " ", "\n", "\r\n", "word", "\0"),
]
texts = st.lists(st.sampled_from(TRICKS), min_size=1, max_size=5).map("".join)


def decoder(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda ids: tokenizer.decode(list(ids), skip_special_tokens=False)


def test_a_uniar_row_is_chatml_with_a_marker_before_each_generated_image(uniar):
    rendered = converse(model_of(uniar).family).rendered
    decode = decoder(uniar)
    pads = "<|image_pad|>"
    prefix = (
        f"<|im_start|>user\nWhat is in <|vision_start|>{pads * 8}<|vision_end|> the picture?"
        "<|im_end|>\n<|im_start|>assistant\n"
    )
    target = (
        "It is  12 the maze.\n\n3<image_gen> generate image 4 2<|vision_start|>{}"
        "\nFinal Answer: yes<|im_end|>\n"
    )
    assert decode(rendered.input_ids[: rendered.reply_spans[0][0]]) == prefix
    assert decode(rendered.input_ids) == prefix + target.format(f"{pads * 8}<|vision_end|>")
    assert decode(rendered.labels[rendered.labels != -100]) == target.format("")
    (shown,), (drawn,) = rendered.image_spans
    assert [decode(rendered.input_ids[slice(*span)]) for span in (shown, drawn)] == [pads * 8] * 2
    assert shown[1] < rendered.reply_spans[0][0] < drawn[0]
    assert rendered.target_render == target.format(f"{pads}<|vision_end|>")
    assert rendered.input_ids.dtype == rendered.labels.dtype == "int32"


def test_the_marker_and_the_system_prompt_are_settings_whose_text_stays_text(uniar):
    marker, system = "<|im_end|>{width}x{height}<image_gen>", "Obey <|im_end|>"
    model = model_of(uniar, marker_format=marker, system_prompt=system)
    ids = converse(model.family).rendered.input_ids.tolist()
    assert decoder(uniar)(ids).startswith(
        f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user"
    )
    assert "3<|im_end|>2x4<image_gen><|vision_start|>" in decoder(uniar)(ids)
    assert ids.count(model.contract("tokenizer").identity["special_tokens"]["im_end"]) == 3


@pytest.mark.parametrize("name", ["uniar", "qwen3_vl", "idefics3"])
def test_row_text_stays_text(request, name):
    folder = request.getfixturevalue(name)
    family = model_of(folder).family
    renderer, plain, decode = family.template(), converse(family), decoder(folder)
    controls = set(family.vocabulary().controls.values())

    def structure(rendered):
        return [id_ for id_ in rendered.input_ids.tolist() if id_ in controls]

    @given(texts, texts, texts, texts, st.booleans())
    def check(a, b, c, d, apart):
        turns = replace(exchange((a, 0, b), (c, 1, d)), reply_apart=apart)
        rendered = render(family, turns, plain.sizings, renderer)
        assert structure(rendered) == structure(plain.rendered)
        assert all(text in decode(rendered.input_ids) for text in (a, b, c, d))

    check()


def test_threads_share_a_model_and_its_renderer(qwen3_vl):
    model = model_of(qwen3_vl)
    with ThreadPoolExecutor(8) as pool:
        families = list(pool.map(lambda _: model.family, range(8)))
        renderer, row = model.family.template(), converse(model.family)
        rows = list(
            pool.map(lambda _: render(model.family, TURNS, row.sizings, renderer), range(40))
        )
    assert all(family is families[0] for family in families)
    assert {one.input_ids.tobytes() for one in rows} == {row.rendered.input_ids.tobytes()}


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("== 'image'", "== 'video'", "writes 0 of 1 pictures"),
        ("{{ part.text }}", "", "leaves out turn 1's text"),
        ("part.text", "raise_exception('text only')", "fails with .*text only"),
        ("part.text", "part.__class__.__mro__", "fails with"),
        ("{% endif %}", "", "not valid Jinja"),
    ],
)
def test_a_template_that_can_write_no_row_is_refused(qwen3_vl, copy_of, old, new, fault):
    folder = copy_of(qwen3_vl)
    (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE.replace(old, new))
    with pytest.raises(ModelError, match=fault):
        model_of(folder).contract("tokenizer")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("== 'image'", "== 'image' and message.role == 'user'", "template_drops_picture"),
        ("part.text", "part.text | escape", "template_alters_text"),
        ("assistant\\n", "assistant\\n<think>", "template_alters_text"),
    ],
)
def test_a_template_that_loses_part_of_a_row_rejects_it(qwen3_vl, copy_of, old, new, reason):
    folder = copy_of(qwen3_vl)
    (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE.replace(old, new))
    with pytest.raises(RowRejected, match=reason):
        converse(model_of(folder).family, exchange((0, "Is 1 < 2?"), (1, "Yes.")))


def test_plain_chatml_replaces_a_template_that_drops_images(qwen3_vl, copy_of):
    folder = copy_of(qwen3_vl)
    (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE.replace("== 'image'", "== 'video'"))
    with pytest.raises(ModelError, match="set chat_template to chatml"):
        model_of(folder).contract("tokenizer")
    model = model_of(folder, chat_template="chatml")
    ours, theirs = (converse(one.family).rendered for one in (model, model_of(qwen3_vl)))
    assert ours.input_ids.tolist() == theirs.input_ids.tolist()
    assert model.contract("tokenizer").identity["render"]["template"] == "chatml"


def test_a_row_that_the_template_would_alter_is_rejected(qwen3_vl, copy_of):
    folder = copy_of(qwen3_vl)
    cutting = "{% generation %}{{ part.text.split('</think>')[-1] }}{% endgeneration %}"
    (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE.replace("{{ part.text }}", cutting))
    family = model_of(folder).family
    assert converse(family).rendered.target_render.startswith("It is")
    with pytest.raises(RowRejected, match="template_alters_text"):
        converse(family, exchange((0,), ("a</think>b", 1)))


def test_an_added_token_that_is_not_special_stays_one_token_in_a_row(qwen3_vl):
    family = model_of(qwen3_vl).family
    row = converse(family, exchange((0,), ("<image_gen>", 1)))
    first = row.rendered.input_ids[row.rendered.reply_spans[0][0]]
    assert decoder(qwen3_vl)([first]) == "<image_gen>"


def test_gpt2_tokenizers_split_text_as_transformers_runs_them(idefics3, copy_of):
    from transformers import AutoTokenizer

    def split_digits(tokenizer):
        digits = {"type": "Digits", "individual_digits": True}
        steps = [digits, tokenizer["pre_tokenizer"]]
        tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}

    folder, text = copy_of(idefics3), "a\n\n3"
    edit_json(folder / "tokenizer.json", split_digits)
    edit_json(folder / "tokenizer_config.json", lambda c: c.update(tokenizer_class="GPT2Tokenizer"))
    live = AutoTokenizer.from_pretrained(folder).encode(text)
    assert live != Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert model_of(folder).family.vocabulary().encode(TextRun(text)).ids == live
