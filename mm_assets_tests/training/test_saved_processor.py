"""The stock processor, loaded from what a trainer saved, gives the prompts that the cache has."""

import shutil

import pytest
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer, Trainer
from trl import DPOTrainer, SFTTrainer

from mm_assets import match_processor, open_cache
from mm_assets.errors import ModelError
from mm_assets_tests.kit.chats import stock
from mm_assets_tests.kit.frozen import FIRST, SECOND
from mm_assets_tests.kit.tiny import DATED_TEMPLATE
from mm_assets_tests.kit.tiny.templates import CHATML, QWEN_PICTURE
from mm_assets_tests.kit.trainers import EXCHANGES, from_cache, load, lora, write_rows

SYSTEM = 'Say "it\'s {{ 1 }}" {% raw %} #}\\n,\nnaïvely 🙂.'
TEMPLATE = CHATML.replace("PICTURE", QWEN_PICTURE)
SYSTEM_AS_STRING = (
    "{% if messages[0].role == 'system' %}{{ 'Rule: ' + messages[0].content }}"
    "{% set messages = messages[1:] %}{% endif %}" + TEMPLATE
)
WITH_VARIABLES = "\n{% if tone is defined %}{{ tone.words | join(' ') }} {{ terse }}{% endif %}"


def assert_same_prompts(folder, chats):
    """From the source's own pictures, and with no option given."""
    processor = AutoProcessor.from_pretrained(folder)
    for item in open_cache(chats.store, "all"):
        pictures, asked, *_ = EXCHANGES[item["source"]["row"]]
        turn = ("user", *map(chats.picture, pictures), asked)
        ids = stock(processor, [turn], add_generation_prompt=True)["input_ids"][0]
        assert ids.tolist() == item["input_ids"][: item["prefix_length"]].tolist()


@pytest.mark.parametrize(
    ("model_type", "template", "settings"),
    [
        ("idefics3", None, {"image_splitting": False, "system_prompt": SYSTEM}),
        ("smolvlm", None, {"image_splitting": False}),
        ("gemma4", None, {"system_prompt": "Be brief."}),
        ("qwen3_vl", SYSTEM_AS_STRING, {"max_pixels": 8000, "system_prompt": "Be brief."}),
        ("qwen2_vl", None, {"min_pixels": 20000, "chat_template": "chatml", "system_prompt": "Hi"}),
        ("mistral3", DATED_TEMPLATE, {"template_date": "2024-02-29"}),
        (
            "qwen3_vl",
            WITH_VARIABLES + TEMPLATE,
            {"template_variables": {"tone": {"words": ["dry", "é"]}, "terse": False}},
        ),
    ],
    ids=["tiles", "general tiles", "audio too", "most", "least and chatml", "date", "variables"],
)
def test_each_setting_reaches_the_saved_processor(tiny, tmp_path, model_type, template, settings):
    chats = write_rows(tmp_path, tiny(model_type, **{"template": template} if template else {}))
    chats.build(**settings)
    from_cache(Trainer, chats).save_model()
    assert_same_prompts(tmp_path / "run", chats)
    with pytest.raises(AssertionError):
        assert_same_prompts(chats.model, chats)


@pytest.mark.parametrize(
    ("kind", "given", "adapters"),
    [
        (Trainer, AutoTokenizer, False),
        (SFTTrainer, None, True),
        (SFTTrainer, AutoProcessor, False),
        (DPOTrainer, None, True),
    ],
)
def test_checkpoints_and_the_last_save_have_it_whoever_loaded_it(rows, kind, given, adapters):
    chats = rows("qwen2_5_vl", kind is DPOTrainer, max_pixels=6000, system_prompt="Be brief.")
    own = {"peft_config": lora()} if adapters else {}
    if given:
        own["processing_class"] = given.from_pretrained(chats.model, min_pixels=5900)
    trainer = from_cache(kind, chats, own, max_steps=1, save_strategy="steps", save_steps=1)
    trainer.train()
    trainer.save_model()
    if given is AutoProcessor:  # As many scripts end.
        own["processing_class"].save_pretrained(chats.folder / "run")
    assert_same_prompts(chats.folder / "run", chats)
    assert_same_prompts(chats.folder / "run/checkpoint-1", chats)


def test_a_tuned_model_trains_again_on_a_cache_with_other_settings(rows):
    first = rows("qwen2_5_vl", False, max_pixels=6000, system_prompt="Be brief.")
    from_cache(Trainer, first).save_model()
    for name, chats in [("same", first), ("plain", rows("qwen2_5_vl", name="plain"))]:
        trainer = from_cache(SFTTrainer, chats, {"model": load(first.folder / "run")})
        trainer.save_model(first.folder / name)
        assert_same_prompts(first.folder / name, chats)


def test_a_cache_built_from_a_tuned_model_adds_only_defaults_that_differ(rows, tmp_path):
    first = rows("qwen2_5_vl", False, max_pixels=6000, system_prompt="Be brief.")
    from_cache(Trainer, first).save_model()
    tuned, templates = first.folder / "run", []
    for name, system in [("same", "Be brief."), ("other", "Be long.")]:
        chats = write_rows(tmp_path / name, tuned)
        chats.build(system_prompt=system)
        from_cache(Trainer, chats).save_model()
        saved = chats.folder / "run"
        assert_same_prompts(saved, chats)
        open_cache(first.store).verify(tokenizer=saved)
        templates.append((saved / "chat_template.jinja").read_text())
    assert templates[0] == (tuned / "chat_template.jinja").read_text() != templates[1]


def test_a_base_model_is_saved_to_stop_where_its_template_ends_a_turn(rows):
    chats = rows("qwen2_5_vl")
    model, tokenizer = load(chats.model), AutoTokenizer.from_pretrained(chats.model)
    text_end, turn_end = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    model.generation_config.eos_token_id = text_end
    from_cache(Trainer, chats, {"model": model}).save_model()
    assert load(chats.folder / "run").generation_config.eos_token_id == [text_end, turn_end]


def test_a_callers_own_system_turn_comes_first(rows):
    chats = rows("qwen2_5_vl", False, max_pixels=6000, system_prompt="Be brief.")
    plain = AutoProcessor.from_pretrained(chats.model)
    matched = match_processor(AutoProcessor.from_pretrained(chats.model), open_cache(chats.store))
    turns = [("system", "Be long."), ("user", "Why?")]
    assert stock(matched, turns)["input_ids"].equal(stock(plain, turns)["input_ids"])
    with pytest.raises(ModelError, match="does not resize pictures"):
        match_processor(plain.tokenizer, open_cache(chats.store))


def test_a_model_without_a_processor_gets_that_of_the_caches_model(rows, tmp_path):
    chats = rows("qwen2_5_vl", False, max_pixels=6000, system_prompt="Be brief.")
    load(chats.model).save_pretrained(tmp_path / "bare")
    from_cache(Trainer, chats, {"model": load(tmp_path / "bare")}).save_model()
    assert_same_prompts(chats.folder / "run", chats)


@pytest.mark.parametrize(("stores", "name"), [(SECOND, "idefics3"), (FIRST, "qwen3_vl")])
def test_a_store_of_an_older_version_has_all_that_it_needs(tmp_path, stores, name):
    store = shutil.copytree(stores / "stores" / name, tmp_path / "store")
    source = stores / ("source/chats" if stores is SECOND else "source")
    cache = open_cache(store, "all", source=source, overlay=FIRST / "overlay")
    processor = AutoProcessor.from_pretrained(FIRST / "models" / name)
    match_processor(processor, cache).save_pretrained(tmp_path / "saved")
    processor = AutoProcessor.from_pretrained(tmp_path / "saved")
    for item in cache:
        pictures, turns = cache.images(item), []
        for message in item["messages"][: item["taught_messages"].index(True)]:
            parts = (p["text"] if "text" in p else pictures[p["index"]] for p in message["content"])
            turns.append((message["role"], *parts))
        ids = stock(processor, turns, add_generation_prompt=True)["input_ids"][0]
        assert ids.tolist() == item["input_ids"][: item["prefix_length"]].tolist()


def test_a_cap_on_the_long_edge_becomes_a_bound_on_the_area(rows, caplog):
    chats = rows("qwen3_vl", profile="legacy_cap_qwen", max_long_edge=130)
    processor = match_processor(AutoProcessor.from_pretrained(chats.model), open_cache(chats.store))
    grid = processor.image_processor(Image.new("RGB", (1024, 1024)))["image_grid_thw"]
    assert grid.tolist() == [[1, 128 // 16, 128 // 16]]
    assert "long edge of 128" in caplog.text
