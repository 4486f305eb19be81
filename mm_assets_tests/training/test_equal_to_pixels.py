"""A few steps from the cache end at the weights that the stock trainer reaches from pixels."""

import json

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file
from transformers import Trainer
from trl import DPOTrainer, SFTTrainer

from mm_assets_tests.kit.beside import on_two_ranks
from mm_assets_tests.kit.clip_trial import for_two_ranks
from mm_assets_tests.kit.trainers import (
    TRAINERS,
    assert_same_moves,
    from_cache,
    from_pixels,
    load,
    lora,
    pixel_moves,
    trained,
    write_rows,
)

BOTH = pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
ONE_BY_ONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}


@BOTH
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3"])
def test_full_fine_tuning_with_accumulation_equals_whole_batches(rows, kind, model_type):
    chats = rows(model_type)
    found = trained(from_cache(kind, chats, **ONE_BY_ONE))
    assert_same_moves(found, pixel_moves(Trainer, chats))


def test_the_order_and_the_validation_loss_are_the_stock_trainers(rows):
    chats, options = rows("qwen3_vl"), {"train_sampling_strategy": "random", "max_steps": 6}
    ours = from_cache(Trainer, chats, **options)
    found, theirs = trained(ours), from_pixels(Trainer, chats, **options)
    assert_same_moves(found, trained(theirs))
    loss = ours.evaluate(ours.train_dataset)["eval_loss"]
    assert loss == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-4)
    predicted, expected = ours.predict(ours.train_dataset), theirs.predict(theirs.eval_dataset)
    taught = expected.label_ids != -100
    assert (predicted.label_ids == expected.label_ids).all()
    logits = [
        one.predictions if isinstance(one.predictions, type(taught)) else one.predictions[0]
        for one in (predicted, expected)
    ]
    assert logits[0][taught] == pytest.approx(logits[1][taught], abs=1e-3)


@BOTH
def test_lora(rows, kind):
    chats = rows("qwen2_5_vl")

    def own():
        torch.manual_seed(0)
        if kind is SFTTrainer:
            return {"peft_config": lora()}
        return {"model": get_peft_model(load(chats.model), lora())}

    found = trained(from_cache(kind, chats, own()))
    assert_same_moves(found, trained(from_pixels(kind, chats, own())))
    assert all("lora_" in name for name in found)


@pytest.mark.parametrize(("kind", "model_type"), [(Trainer, "qwen2_5_vl"), (SFTTrainer, "smolvlm")])
def test_the_projector_is_trained_under_the_cut(rows, kind, model_type):
    chats = rows(model_type, cut="tower")
    found = trained(from_cache(kind, chats))
    assert_same_moves(found, pixel_moves(kind, chats, cut="tower"))
    assert any("merger" in name or "connector" in name for name in found)


def test_lora_on_the_projector_under_the_cut(rows):
    chats = rows("qwen2_5_vl", cut="tower")
    found = trained(from_cache(SFTTrainer, chats, {"peft_config": lora()}))
    assert_same_moves(
        found, trained(from_pixels(SFTTrainer, chats, {"peft_config": lora()}, "tower"))
    )
    assert any("merger" in name for name in found)


@pytest.mark.parametrize(
    ("settings", "adapters", "options"),
    [
        ({}, False, {}),
        ({}, True, {}),
        ({"cut": "tower"}, False, {}),
        ({"reference": True}, False, {}),
        ({"reference": True}, True, {"ld_alpha": 0.3}),
    ],
)
def test_dpo(rows, settings, adapters, options):
    chats, cut = rows("qwen2_5_vl", True, **settings), settings.get("cut", "projector")

    def own(**more):
        return {"peft_config": lora(**more)} if adapters else {}

    ours = from_cache(DPOTrainer, chats, own(), **options)
    assert (ours.ref_model is None) == (adapters or "reference" in settings)
    theirs = from_pixels(DPOTrainer, chats, own(exclude_modules=".*visual.*"), cut, **options)
    theirs.model.load_state_dict(ours.model.state_dict())
    assert_same_moves(trained(ours), trained(theirs))


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [
        (Trainer, "qwen2_5_vl"),
        (Trainer, "qwen3_vl_moe"),
        (SFTTrainer, "qwen3_vl"),
        (SFTTrainer, "smolvlm"),
        (DPOTrainer, "qwen2_5_vl"),
    ],
)
def test_packed_steps_equal_padded_ones(rows, kind, model_type):
    chats, shapes = rows(model_type, kind is DPOTrainer), []
    ours = from_cache(kind, chats, {"packed": True, "tokens_per_batch": 10**5})
    ours.model.get_input_embeddings().register_forward_hook(
        lambda *call: shapes.append(call[2].shape)
    )
    found = trained(ours)
    stock = DPOTrainer if kind is DPOTrainer else Trainer
    assert_same_moves(found, pixel_moves(stock, chats, per_device_train_batch_size=8))
    assert shapes[-1][0] == 1


@pytest.mark.slow
def test_two_ranks_equal_one_even_where_a_rank_has_no_picture(rows, tmp_path):
    one = {"per_device_train_batch_size": 1}
    budget = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 8}
    jobs = {
        "full": {"kind": "Trainer", "args": one},
        "cut": {"kind": "SFTTrainer", "args": {**one, "ddp_find_unused_parameters": False}},
        "pairs": {"kind": "DPOTrainer", "args": one},
        "budget": {
            "kind": "Trainer",
            "args": budget,
            "own": {"tokens_per_batch": 150, "packed": True},
        },
        "budget of pairs": {"kind": "DPOTrainer", "args": budget, "own": {"tokens_per_batch": 500}},
    }
    model = rows("qwen2_5_vl", True, name="first").model
    made = {}
    for name, job in jobs.items():
        made[name] = write_rows(tmp_path / name, model, job["kind"] == "DPOTrainer")
        made[name].build(precision="float32", cut="tower" if name == "cut" else "projector")
    clips = for_two_ranks(tmp_path / "clips", model)
    with_clips = jobs | {"clips": {"kind": "Trainer", "args": one}}
    on_two_ranks("mm_assets_tests.kit.trainers", tmp_path, model, json.dumps(with_clips))
    # test_clips.py holds one process to the step that frames give.
    alone = trained(from_cache(Trainer, clips))
    assert_same_moves(load_file(clips.folder / "moves-1.safetensors"), alone)
    for name, job in jobs.items():
        size, cut = 8 if "budget" in name else 2, "tower" if name == "cut" else "projector"
        stock = from_pixels(
            TRAINERS[job["kind"]], made[name], cut=cut, per_device_train_batch_size=size
        )
        expected = trained(stock)
        for rank in "01":
            assert_same_moves(load_file(tmp_path / name / f"moves-{rank}.safetensors"), expected)
