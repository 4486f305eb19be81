"""Answers from the cache are those that stock transformers gives from pixels."""

import copy
import logging
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from peft import get_peft_model
from transformers import AutoProcessor, GenerationConfig, Seq2SeqTrainer
from trl import SFTTrainer

from mm_assets import generate, open_cache
from mm_assets.encoders.transformers.parts import tower_blocks
from mm_assets.errors import ModelError, SettingsError
from mm_assets_tests.kit.beside import on_two_ranks
from mm_assets_tests.kit.chats import MODELS, Chats, said
from mm_assets_tests.kit.clip_trial import ROWS as CLIP_ROWS
from mm_assets_tests.kit.clip_trial import frames_of, stock_row, with_clips
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.predicting import STEPS, predicting
from mm_assets_tests.kit.released import source_of
from mm_assets_tests.kit.tiny import THINKING_TEMPLATE
from mm_assets_tests.kit.trainers import from_cache, load, lora

ROWS = [
    said("<image>What is this?", "A maze.", images=["3.png"], level=1),
    said("Count to three.", "1, 2, 3."),
    said("<image>What is this?", "Another.", images=["twin.png"]),
    said(
        *("Compare <image> with <image>.", "They differ.", "And this?<image>", "It is square."),
        images=["0.png", "1.png", "2.png"],
    ),
    said("Look: <image>", "Seen.", images=["1.png"]),
    said("Hi.", "Hello.", "Who are you?", "A model."),
]
"""The first and third have the same tokens, and differ only in their pixels."""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Asked:
    """A cache, and each row's last prompt as the stock processor makes it."""

    def __init__(self, folder, checkpoint, rows=ROWS, **settings):
        self.chats, self.rows = with_clips(folder, checkpoint, rows), rows
        (self.chats.source / "twin.png").write_bytes(png(9, self.chats.picture("3.png").size))
        self.cache = self.chats.cache(precision="float32", **settings)
        assert [item["source"]["row"] for item in self.cache] == list(range(len(rows)))
        self.processor, self.model = AutoProcessor.from_pretrained(checkpoint), load(checkpoint)
        self.prompts = [
            stock_row(
                self.processor,
                self.chats,
                row | {"messages": row["messages"][:-1]},
                frames_of(item),
                prompt=True,
            )
            for row, item in zip(rows, self.cache, strict=True)
        ]
        labels = self.cache[0]["labels"]
        self.stop = int(labels[labels != -100][-1])

    def from_pixels(self, inputs, model=None, **options):
        """Each answer's text, and what the model made of each row."""
        options = {"do_sample": False, "eos_token_id": self.stop, **STEPS, **options}
        seen = Seen(self.cache.pad_token_id)
        made = (model or self.model).generate(**inputs, **options, logits_processor=[seen])
        rows = [[*row, self.stop] for row in made[:, inputs["input_ids"].shape[1] :].tolist()]
        return [self.processor.decode(row[: row.index(self.stop)]).strip() for row in rows], seen

    def from_cache(self, model=None, cache=None, **options):
        options = {"eos_token_id": self.stop, **STEPS, **options}
        seen, model = Seen(self.cache.pad_token_id), model or self.model
        return generate(model, cache or self.cache, **options, logits_processor=[seen]), seen

    def require_equal(self, model=None, numbers=None, tolerance=2e-4, **options):
        numbers = numbers or range(len(self.rows))
        table, seen = self.from_cache(model, self.cache.select(numbers), batch_size=4, **options)
        expected = []
        for number in numbers:
            texts, stock = self.from_pixels(self.prompts[number], model, **options)
            assert seen.distance(stock) < tolerance, f"row {number}"
            expected += texts
        assert list(table["generated"]) == expected
        return table

    def padded_on_the_left(self, numbers):
        """The stock processor's own batch, of rows with one image or none."""
        rows, processor = [self.rows[number] for number in numbers], self.processor
        chats = [[_in_parts(one) for one in row["messages"][:-1]] for row in rows]
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        bos = processor.tokenizer.bos_token
        return processor(
            text=texts,
            images=[list(map(self.chats.picture, row["images"])) for row in rows],
            padding=True,
            padding_side="left",
            add_special_tokens=not (bos and texts[0].startswith(bos)),
            return_tensors="pt",
        )


def _in_parts(message):
    first, *others = message["content"].split("<image>")
    parts = [first, *(part for text in others for part in (None, text))]
    content = [{"type": "text", "text": p} if p else {"type": "image"} for p in parts if p != ""]
    return message | {"content": content}


class Seen:
    """A logits processor that notes the scores that follow each sequence."""

    def __init__(self, pad):
        self.pad, self.scores = pad, {}

    def __call__(self, ids, scores):
        for row, own in zip(ids.tolist(), scores, strict=True):
            start = next(place for place, one in enumerate(row) if one != self.pad)
            self.scores.setdefault(tuple(row[start:]), []).append(own.clone())
        return scores

    def distance(self, other):
        """From the furthest of `other`'s scores to the nearest of its own for the same ids."""
        assert other.scores.keys() <= self.scores.keys(), "the ids differ"
        return max(
            min(float((own - theirs).nan_to_num().abs().max()) for own in self.scores[ids])
            for ids, some in other.scores.items()
            for theirs in some
        )


@pytest.fixture(scope="module")
def asked(tiny, tmp_path_factory):
    @cache
    def make(model_type, clips=False, **settings):
        more = {"rows": CLIP_ROWS, "video_max_frames": 4} if clips else {}
        return Asked(tmp_path_factory.mktemp("asked"), tiny(model_type), **more, **settings)

    return make


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen3_vl",
        *map(slow, ("qwen2_5_vl", "qwen3_5", "idefics3", "smolvlm", "gemma3", "gemma4")),
        *map(slow, ("llava", "llava_next", "llava_onevision", "internvl")),
    ],
)
def test_answers_are_those_from_pixels_and_the_tower_does_not_run(asked, model_type):
    trial = asked(model_type)
    table = trial.require_equal()
    assert list(table.columns) == ["sample_id", "generated", "reference", "metadata"]
    assert list(table["sample_id"]) == [item["sample_id"] for item in trial.cache]
    assert list(table["reference"]) == [row["messages"][-1]["content"] for row in ROWS]
    assert table["metadata"][0] == {"level": 1}
    if model_type not in ("qwen3_5", "gemma4"):  # Their tiny models' scores differ too little.
        assert table["generated"][0] != table["generated"][2]
    one, twin = (trial.from_pixels(trial.prompts[n], max_new_tokens=1)[1] for n in (0, 2))
    assert one.distance(twin) > 0.01, "the test could not tell one image from another"

    model, batch = copy.deepcopy(trial.model), [0, 2, 4]
    for block in tower_blocks(model):
        block.register_forward_pre_hook(lambda *_: pytest.fail("the tower ran"))
    texts, stock = trial.from_pixels(trial.padded_on_the_left(batch))
    table, seen = trial.from_cache(model, trial.cache.select(batch))
    assert list(table["generated"]) == texts
    assert seen.distance(stock) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "cut"),
    [
        *((one, "projector") for one in ("qwen2_5_vl", "qwen3_vl", "smolvlm", "gemma4")),
        *((one, "tower") for one in ("qwen3_5", "llava_onevision")),
        ("internvl", "projector"),
    ],
)
def test_clips_among_images_and_text_also_with_beams(asked, model_type, cut):
    trial = asked(model_type, clips=True, cut=cut)
    # transformers cannot run InternVL on a row that has both kinds.
    trial.require_equal(numbers=[0, 1, 2, 4] if model_type == "internvl" else None)
    beams = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 3}
    together, seen = trial.from_cache(**beams)
    alone, seen_alone = trial.from_cache(batch_size=1, **beams)
    assert together.equals(alone)
    assert seen.distance(seen_alone) < 2e-4
    for number in (1, 2):
        first_step = trial.from_pixels(trial.prompts[number], max_new_tokens=1)[1]
        ((ids, (logits,)),) = first_step.scores.items()
        for beam in seen.scores[ids]:
            torch.testing.assert_close(beam, logits.log_softmax(0), atol=2e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["qwen3_vl", slow("smolvlm"), slow("gemma3")])
def test_beams_and_several_answers(asked, model_type):
    trial = asked(model_type)
    table = trial.require_equal(num_beams=3, num_return_sequences=2, max_new_tokens=3)
    assert list(table["sample_id"]) == [item["sample_id"] for item in trial.cache for _ in "12"]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_vl", "smolvlm"])
def test_a_tuned_projector_is_used_under_the_cut(asked, model_type):
    trial = asked(model_type, cut="tower")
    model = copy.deepcopy(trial.model)
    for name, weight in model.named_parameters():
        if "merger" in name or "connector" in name:
            weight.data *= -1
    assert not trial.require_equal(model).equals(trial.require_equal())


@pytest.mark.slow
def test_int8_features_give_nearly_the_same_scores(asked):
    trial = asked("qwen3_vl", feature_dtype="int8")
    seen = trial.from_cache(max_new_tokens=1)[1]
    stock = trial.from_pixels(trial.prompts[3], max_new_tokens=1)[1]
    assert 0 < seen.distance(stock) < 0.1


CALL = {"type": "function", "function": {"name": "zoom", "arguments": {"times": 2}}}
TOOL = {
    "type": "function",
    "function": {"name": "zoom", "description": "Zooms.", "parameters": {"properties": {}}},
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


HARD = [
    said("<image>What is it?", "SECRET", images=["0.png"]),
    said("<image>One?", "Yes.", "<image>Two?", "No.", "So?", "SECRET", images=["0.png", "1.png"]),
    said("One?", "Yes.", "Two?", "SECRET"),
    said("<image>Say it.", "\n\nSECRET", images=["2.png"]),
    {
        "messages": [
            turn("user", "<image>Why?"),
            turn("assistant", "So.", reasoning_content="Let me see."),
            turn("user", "And<image>?"),
            turn("assistant", "SECRET", reasoning_content="SECRET again."),
        ],
        "images": ["1.png", "2.png"],
    },
]
WITH_TOOLS = [
    {
        "messages": [turn("user", "<image>Read it."), *rest],
        "tools": [TOOL],
        "images": ["3.png"],
    }
    for rest in (
        [turn("assistant", "SECRET", tool_calls=[CALL])],
        [
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "Larger."),
            turn("assistant", "SECRET"),
        ],
    )
]


@pytest.mark.parametrize(
    ("template", "rows"),
    [
        ("qwen3_5_think", [*HARD, *WITH_TOOLS]),
        slow("qwen3_5_nothink", [*HARD, *WITH_TOOLS]),
        slow("qwen3_vl", [*HARD[:4], *WITH_TOOLS]),
        slow(None, HARD),
    ],
)
def test_the_prompt_is_the_templates_own_and_holds_nothing_of_the_reference(
    tiny, tmp_path, caplog, template, rows
):
    source = source_of(template) if template else THINKING_TEMPLATE
    chats = Chats(tmp_path, tiny("qwen3_vl", template=source)).write("rows.jsonl", rows)
    cache, processor = chats.cache(), AutoProcessor.from_pretrained(chats.model)
    seen = Seen(cache.pad_token_id)
    table = generate(load(chats.model), cache, max_new_tokens=1, logits_processor=[seen])
    expected = set()
    for row in rows:
        thinks = {"enable_thinking": True} if "reasoning_content" in row["messages"][-1] else {}
        text = processor.apply_chat_template(
            list(map(_in_parts, row["messages"][:-1])),
            tools=row.get("tools"),
            add_generation_prompt=True,
            **thinks,
        )
        images = list(map(chats.picture, row.get("images", ()))) or None
        expected.add(tuple(processor(text=text, images=images)["input_ids"][0]))
    assert sorted(map(processor.decode, seen.scores)) == sorted(map(processor.decode, expected))
    assert seen.scores.keys() == expected
    assert not any("SECRET" in processor.decode(ids) for ids in seen.scores)
    assert table["reference"].str.contains("SECRET").all()
    assert "as in training" not in caplog.text


@pytest.mark.parametrize("template", ["qwen3_5_think", slow("qwen3_vl")])
def test_a_chat_that_ends_with_a_question_is_asked_that_one(tiny, tmp_path, template):
    """As a test file has it that withholds only the last answer."""
    rows = [row | {"messages": row["messages"][:-1]} for row in (*HARD[1:3], ROWS[3])]
    if "think" in template:
        rows.append(HARD[4] | {"messages": HARD[4]["messages"][:-1]})
    chats = Chats(tmp_path, tiny("qwen3_vl", template=source_of(template)))
    chats.write("test.jsonl", rows).write("train.jsonl", ROWS[1:2]).cache()
    cache, processor = open_cache(chats.store, "test"), AutoProcessor.from_pretrained(chats.model)
    seen = Seen(cache.pad_token_id)
    table = generate(load(chats.model), cache, max_new_tokens=1, logits_processor=[seen])
    expected = set()
    for row in rows:
        chat = list(map(_in_parts, row["messages"]))
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        images = list(map(chats.picture, row.get("images", ()))) or None
        expected.add(tuple(processor(text=text, images=images)["input_ids"][0]))
    assert sorted(map(processor.decode, seen.scores)) == sorted(map(processor.decode, expected))
    assert table["reference"].isna().all()


@pytest.mark.parametrize("cut", ["projector", slow("tower")])
def test_a_pair_a_prompt_alone_and_a_reply_with_an_image(asked, tmp_path, cut):
    trial, question = asked("qwen3_vl"), ROWS[0]["messages"][0]
    chats = Chats(tmp_path, trial.chats.model)
    chats.write("a.jsonl", [said(question["content"], "So: <image>", images=["3.png", "1.png"])])
    pair = {"prompt": question["content"], "chosen": "Good.", "rejected": "Bad."}
    chats.write("b.jsonl", [pair | {"images": ["3.png"]}])
    chats.write("test.jsonl", [{"prompt": [question], "solution": "7", "images": ["3.png"]}])
    table, seen = trial.from_cache(cache=chats.cache(precision="float32", cut=cut))
    texts, stock = trial.from_pixels(trial.prompts[0])
    assert list(table["generated"]) == texts * 3
    assert stock.distance(seen) < 2e-4
    assert table["reference"][0].startswith("So:")
    assert "pad" not in table["reference"][0]
    assert table["reference"][1] == "Good."
    assert list(table["reference"].isna()) == [False, False, True]
    assert table["metadata"][2] == {"solution": "7"}


def test_defaults_are_greedy_and_long_and_stop_where_the_template_ends_a_turn(asked, caplog):
    trial = asked("qwen3_vl")
    model, some = copy.deepcopy(trial.model), trial.cache.select([1])
    model.generation_config = GenerationConfig(do_sample=True, temperature=9.0, eos_token_id=None)
    word = trial.processor.tokenizer.convert_tokens_to_ids("a")

    def says(count):
        start = trial.prompts[1]["input_ids"].shape[1]
        return lambda _, ids: [trial.stop if len(ids) - start == count else word]

    assert generate(model, some, prefix_allowed_tokens_fn=says(25))["generated"][0] == "a" * 25
    assert "cut off" not in caplog.text
    stopped = generate(model, some, prefix_allowed_tokens_fn=says(25), stop_strings="aaa")
    assert stopped["generated"][0] == "aaa"
    with caplog.at_level(logging.WARNING):
        short = generate(model, some, generation_config=GenerationConfig(**STEPS))
    assert list(short["generated"]) == trial.from_pixels(trial.prompts[1])[0]
    assert "1 of 1 answers were cut off at 5 tokens" in caplog.text
    torch.manual_seed(0)
    drawn = generate(model, some, do_sample=True, num_return_sequences=3, **STEPS)
    assert drawn["generated"].nunique() == 3
    assert generate(model, trial.cache.select([])).shape == (0, 4)


def test_a_trainers_adapted_model_answers_and_goes_on_training_as_before(asked):
    trial = asked("qwen3_vl")
    own = {"peft_config": lora(lora_dropout=0.5)}
    trainer = from_cache(SFTTrainer, trial.chats, own, activation_checkpointing=True, max_steps=1)
    model = trainer.model.train()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05, generator=torch.Generator().manual_seed(0))
    model.activation_checkpointing_enable()
    model.config.use_cache = model.generation_config.use_cache = False
    assert not any(
        weight.numel() for weight in tower_blocks(model.get_base_model())[0].parameters()
    )
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()

    table, seen = trial.from_cache(model)

    assert [module.training for module in model.modules()] == modes
    assert (model.config.use_cache, model.generation_config.use_cache) == (False, False)
    assert torch.get_rng_state().equal(state)
    texts, stock = trial.from_pixels(trial.prompts[3], model.eval(), use_cache=True)
    assert seen.distance(stock) < 2e-4
    assert table["generated"][3] == texts[0] != trial.from_pixels(trial.prompts[3])[0][0]
    assert np.isfinite(trainer.train().training_loss)


def test_what_cannot_be_answered_is_refused(asked, tiny, tmp_path):
    trial = asked("qwen3_vl")
    changed = copy.deepcopy(trial.model)
    trial.from_cache(changed, max_new_tokens=1)
    next(tower_blocks(changed)[0].parameters()).data += 1
    adapted = get_peft_model(copy.deepcopy(trial.model), lora(init_lora_weights=False))
    uniar = open_cache(shutil.copytree(MODELS.parent / "stores/uniar", tmp_path / "store"), "all")
    for model, given, error, words in [
        (changed, trial.cache, ModelError, "tower's weights are not"),
        (adapted, trial.cache, ModelError, "may change the vision tower"),
        (load(tiny("qwen2_5_vl")), trial.cache, ModelError, "type is 'qwen2_5_vl'"),
        (str(trial.chats.model), trial.cache, ModelError, "takes a loaded model"),
        (trial.model, uniar, ModelError, "UniAR cannot generate"),
        (trial.model, [trial.cache[0]], SettingsError, "what open_cache returns"),
    ]:
        with pytest.raises(error, match=words):
            generate(model, given)
    with pytest.raises(SettingsError, match="batch_size"):
        generate(trial.model, trial.cache, 0)


def test_the_template_is_found_with_the_cache_if_the_models_folder_lacks_it(asked, tmp_path):
    trial = asked("qwen3_vl")
    trial.model.save_pretrained(tmp_path)
    trial.require_equal(load(tmp_path), numbers=[3])


@pytest.mark.slow
def test_a_zebra_cot_store_of_format_1_is_answered(tmp_path):
    cache = open_cache(
        shutil.copytree(MODELS.parent / "stores/idefics3", tmp_path / "store"), "all"
    )
    table = generate(load(MODELS / "idefics3"), cache, max_new_tokens=2)
    assert list(table["sample_id"]) == [item["sample_id"] for item in cache]
    assert table["reference"].str.contains("Final Answer").all()


def seq2seq(trial, folder, *kind, **own):
    return predicting(copy.deepcopy(trial.model), trial.cache, folder, *kind, **own)


def require_predictions(trial, predictions, labels, numbers=(0, 1, 2, 3, 4, 5)):
    def texts(rows):
        unused = (-100, trial.cache.pad_token_id)
        return [trial.processor.decode(row[~np.isin(row, unused)]).strip() for row in rows]

    assert texts(predictions) == [trial.from_pixels(trial.prompts[n])[0][0] for n in numbers]
    assert texts(labels) == [ROWS[n]["messages"][-1]["content"] for n in numbers]


@pytest.mark.slow
def test_two_ranks_predict_each_sample_once(asked, tmp_path):
    """Six samples do not fill two batches of four."""
    trial = asked("qwen3_vl")
    on_two_ranks("mm_assets_tests.kit.predicting", tmp_path, trial.chats.model, trial.chats.store)
    for rank in "01":
        require_predictions(trial, **np.load(tmp_path / f"{rank}.npz"))


def test_predict_with_generate(asked, tmp_path):
    trial = asked("qwen3_vl")

    def metrics(made):
        return {"answers": len(made.predictions)}

    trainer = seq2seq(trial, tmp_path, compute_metrics=metrics, eval_dataset=trial.cache)
    require_predictions(trial, *trainer.predict(trial.cache)[:2])
    require_predictions(trial, *trainer.predict(trial.cache.select([3, 0, 3]))[:2], [3, 0, 3])
    scores = trainer.evaluate()
    assert scores["eval_answers"] == len(ROWS)
    trainer.compute_metrics = None
    assert trainer.evaluate()["eval_loss"] == pytest.approx(scores["eval_loss"])
    assert np.isfinite(trainer.train().training_loss)
    with pytest.raises(SettingsError, match="one prediction for each sample"):
        trainer.predict(trial.cache, num_beams=2, num_return_sequences=2)

    chats = Chats(tmp_path, trial.chats.model)
    chats.write("c.jsonl", [{"prompt": ROWS[1]["messages"][:1], "solution": "7"}])
    prompts = chats.cache(precision="float32")
    assert trainer.predict(prompts).predictions.shape[0] == 1
    with pytest.raises(SettingsError, match="no reply"):
        trainer.evaluate(prompts)

    class Own(Seq2SeqTrainer):
        def prediction_step(self, *arguments, **named):
            return super().prediction_step(*arguments, **named)

    with pytest.raises(SettingsError, match="Own's own prediction_step"):
        seq2seq(trial, tmp_path, Own).predict(trial.cache)
