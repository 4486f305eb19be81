"""What stops a loop of one's own from training without its pictures, or with another tower's."""

import copy
from functools import partial

import pytest
import torch
from accelerate.utils import send_to_device
from peft import get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoProcessor

from mm_assets import collate, freeze_tower, model_inputs, open_cache
from mm_assets.errors import ModelError
from mm_assets_tests.kit.chats import Chats, stock
from mm_assets_tests.kit.tiny import MODEL_TYPES
from mm_assets_tests.kit.trainers import load, lora

QUICK = ("qwen2_5_vl", "qwen3_vl", "idefics3", "gemma3")
GENERATING = [one for one in MODEL_TYPES if one != "molmo3"]
"""Its generation names ids that a tiny vocabulary lacks."""
BLIND = "neither features nor pixels"


def batch_of(chats):
    cache = open_cache(chats.store, "all")
    return collate(list(cache), cache.pad_token_id)


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(t, marks=() if t in QUICK else pytest.mark.slow) for t in GENERATING],
)
def test_a_frozen_tower_refuses_bare_image_tokens_and_still_generates(tiny, tmp_path, model_type):
    model, processor = load(tiny(model_type)), AutoProcessor.from_pretrained(tiny(model_type))
    turn = ("user", Chats(tmp_path).picture("0.png"), "What is this?")
    inputs = stock(processor, [turn], add_generation_prompt=True)
    options = {"max_new_tokens": 3, "do_sample": False}
    expected = model.generate(**inputs, **options)

    freeze_tower(model)

    with pytest.raises(ModelError, match=BLIND):
        model(inputs["input_ids"])
    assert model.generate(**inputs, **options).equal(expected)


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "idefics3"])
@pytest.mark.parametrize("adapters", [None, "before", "after"])
def test_collates_batch_alone_is_refused(rows, model_type, adapters):
    chats = rows(model_type)
    batch, codes = batch_of(chats)
    model = load(chats.model)
    expected = model(**model_inputs(model, batch, codes)).loss
    model = get_peft_model(model, lora()) if adapters == "before" else model
    freeze_tower(model)
    model = get_peft_model(model, lora()) if adapters == "after" else copy.deepcopy(model)

    with pytest.raises(ModelError, match=BLIND):
        model(**batch)
    torch.testing.assert_close(model(**model_inputs(model, batch, codes)).loss, expected)
    text = batch["input_ids"][1:2]
    assert model(input_ids=text, labels=text).loss.isfinite()


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_collates_batch_is_refused_by_a_model_that_was_never_frozen(rows, model_type):
    chats = rows(model_type)
    cache, model = open_cache(chats.store, "all"), load(chats.model)
    to_batch = partial(collate, pad_token_id=cache.pad_token_id)
    batch, codes = next(iter(DataLoader(cache, 8, collate_fn=to_batch, num_workers=1)))
    moved = {name: one.to("cpu") if hasattr(one, "to") else one for name, one in batch.items()}
    for given in (batch, moved, send_to_device(batch, "cpu")):
        with pytest.raises(ModelError, match=BLIND):
            model(**given)
        assert model(**model_inputs(model, given, codes)).loss.isfinite()
    assert "pixel_values" not in to_batch([cache[1]])[0]


def test_generation_may_draw_an_image_token_and_may_keep_no_cache(tiny, tmp_path):
    model, processor = load(tiny("qwen3_vl")), AutoProcessor.from_pretrained(tiny("qwen3_vl"))
    inputs = stock(processor, [("user", Chats(tmp_path).picture("0.png"), "What?")])
    freeze_tower(model)
    pad, options = model.config.image_token_id, {"max_new_tokens": 3, "do_sample": False}
    drawn = model.generate(**inputs, **options, sequence_bias=[[[pad], 1e4]])
    assert drawn[0, -3:].tolist() == [pad] * 3
    afresh = model.generate(**inputs, **options, use_cache=False)
    assert afresh.equal(model.generate(**inputs, **options))


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_model_inputs_notices_another_tower(rows, tiny, model_type):
    chats, other = rows(model_type), tiny(model_type, seed=1)
    batch, codes = batch_of(chats)
    for model in (load(other), load(other, dtype=torch.float16)):
        for _ in range(2):
            with pytest.raises(ModelError, match="tower's weights are not"):
                model_inputs(model, batch, codes)
    adapted = get_peft_model(load(chats.model), lora(init_lora_weights=False))
    with pytest.raises(ModelError, match="may change the vision tower"):
        model_inputs(adapted, batch, codes)
    for dtype in (torch.bfloat16, torch.float16):
        assert "mm_encoder_outputs" in model_inputs(load(chats.model, dtype=dtype), batch, codes)


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "idefics3"])
def test_the_right_tower_may_have_been_in_float16_or_have_lost_its_blocks(rows, tiny, model_type):
    def without_blocks(folder):
        model = load(folder)
        for part in list(model.modules()):
            if isinstance(part, torch.nn.ModuleList) and "Vision" in type(part[0]).__name__:
                del part[:]
        return model

    chats = rows(model_type)
    batch, codes = batch_of(chats)
    for make in (lambda folder: load(folder, dtype=torch.float16).float(), without_blocks):
        assert "mm_encoder_outputs" in model_inputs(make(chats.model), batch, codes)
        with pytest.raises(ModelError, match="tower's weights are not"):
            model_inputs(make(tiny(model_type, seed=1)), batch, codes)


def test_a_batch_of_tensors_alone_still_trains_and_is_warned_of(rows):
    chats = rows("qwen3_vl")
    model, (batch, codes) = load(chats.model), batch_of(chats)
    tensors = {name: value for name, value in batch.items() if torch.is_tensor(value)}
    with pytest.warns(UserWarning, match="tower was not compared"):
        loss = model(**model_inputs(model, tensors, codes)).loss
    assert loss == model(**model_inputs(model, batch, codes)).loss


def test_the_tower_is_read_once_for_each_cache(rows, tiny, tmp_path):
    chats, reads = rows("qwen3_vl"), []
    model = load(chats.model, output_hidden_states=True)
    model.register_state_dict_pre_hook(lambda *_: reads.append(1))
    for _ in range(3):
        model_inputs(model, *batch_of(chats))
    assert len(reads) == 1
    chats.model = tiny("qwen3_vl", seed=1)
    chats.build(precision="float32")
    with pytest.raises(ModelError, match="tower's weights are not"):
        model_inputs(model, *batch_of(chats))
