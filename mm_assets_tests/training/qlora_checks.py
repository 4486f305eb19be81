"""Tests that need bitsandbytes. `test_qlora.py` runs them in a process that has it."""

import pytest
import torch
from peft import get_peft_model, prepare_model_for_kbit_training
from transformers import AutoProcessor, BitsAndBytesConfig
from trl import SFTTrainer

from mm_assets import collate, freeze_tower, model_inputs, open_cache
from mm_assets.errors import ModelError
from mm_assets_tests.kit.trainers import assert_same_moves, from_cache, from_pixels, load, lora

TOWERS = ["visual", "model.visual", "model.vision_model", "model.connector", "lm_head"]
FAMILIES = pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "idefics3"])


def nf4(folder, **options):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    return load(folder, quantization_config=config, device_map="cpu")


def adapter_moves(trainer):
    before = {n: w.clone() for n, w in trainer.model.named_parameters() if w.requires_grad}
    trainer.train()
    return {n: trainer.model.get_parameter(n) - weight for n, weight in before.items()}


def saved(model, origin, folder):
    model.save_pretrained(folder)
    AutoProcessor.from_pretrained(origin).save_pretrained(folder)
    return folder


@FAMILIES
def test_qlora_ends_where_it_does_from_pixels_through_an_unquantised_tower(rows, model_type):
    chats = rows(model_type)
    ours = from_cache(SFTTrainer, chats, {"model": nf4(chats.model), "peft_config": lora()})
    own = {
        "model": nf4(chats.model, llm_int8_skip_modules=TOWERS),
        "peft_config": lora(exclude_modules=".*(visual|vision_model|connector).*"),
    }
    theirs = from_pixels(SFTTrainer, chats, own)
    for name, weight in theirs.model.named_parameters():
        if "lora_" in name:
            weight.data = ours.model.get_parameter(name).data.clone()
    assert_same_moves(adapter_moves(ours), adapter_moves(theirs))


def test_the_trainer_may_load_and_quantise_the_model_itself(rows):
    """It then has transformers' kernels on, which replace the forward of the tower's norms."""
    chats = rows("qwen2_5_vl")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    own = {"model": str(chats.model), "quantization_config": config, "peft_config": lora()}
    trainer = from_cache(SFTTrainer, chats, own)
    assert any(move.any() for move in adapter_moves(trainer).values())
    assert all(weight.numel() for weight in trainer.model.parameters())


def test_qlora_trains_a_quantised_projector_under_the_cut(rows):
    chats = rows("qwen2_5_vl", cut="tower")
    own = {"model": nf4(chats.model, bnb_4bit_use_double_quant=True), "peft_config": lora()}
    moves = adapter_moves(from_cache(SFTTrainer, chats, own))
    assert any(move.any() for name, move in moves.items() if "merger" in name)
    assert not any("blocks" in name for name in moves)


@FAMILIES
def test_a_quantised_tower_is_told_from_another(rows, tiny, tmp_path, model_type):
    chats = rows(model_type)
    cache = open_cache(chats.store, "all")
    merged = load(chats.model)
    layer = next(
        m for n, m in merged.named_modules() if "vis" in n and isinstance(m, torch.nn.Linear)
    )
    torch.manual_seed(0)
    layer.weight.data += 0.02 * layer.weight.std() * torch.randn_like(layer.weight)
    other = saved(merged, chats.model, tmp_path / "other")
    changed = nf4(chats.model)
    next(w for n, w in changed.named_parameters() if "vis" in n and "norm" in n).data += 0.1

    cache.verify(model=nf4(chats.model))
    cache.verify(model=load(saved(nf4(chats.model), chats.model, tmp_path / "4-bit")))
    for model in (changed, nf4(other), load(saved(nf4(other), other, tmp_path / "other-4-bit"))):
        with pytest.raises(ModelError, match="tower's weights are not"):
            from_cache(SFTTrainer, chats, {"model": model, "peft_config": lora()})


@pytest.mark.parametrize("bits", [4, 8])
def test_a_loop_of_ones_own_takes_a_quantised_model(rows, bits):
    chats = rows("qwen2_5_vl")
    cache, config = (
        open_cache(chats.store, "all"),
        BitsAndBytesConfig(**{f"load_in_{bits}bit": True}),
    )
    base = load(chats.model, quantization_config=config, device_map="cpu", dtype=torch.bfloat16)
    model = get_peft_model(prepare_model_for_kbit_training(base), lora()).train()
    freeze_tower(model)
    cache.verify(model=model)
    batch, codes = collate(list(cache), cache.pad_token_id)
    model(**model_inputs(model, batch, codes)).loss.backward()
    assert any(w.grad.any() for w in model.parameters() if w.requires_grad)
