"""Two ranks that shard a model end at the weights that one process reaches."""

import json

import pytest
from peft import PeftModel

from mm_assets_tests.kit import beside
from mm_assets_tests.kit.clip_trial import for_two_ranks
from mm_assets_tests.kit.trainers import (
    TRAINERS,
    assert_same_moves,
    from_cache,
    load,
    lora,
    trained,
)

# The two ranks have 1 and 0 pictures, then 2 and 0, then 1 and 1.
JOBS = {
    "projector": ("Trainer", "smolvlm", "projector"),
    "tower": ("SFTTrainer", "qwen3_vl", "tower"),
    "loose weight": ("Trainer", "llava_onevision", "tower"),
    "lora": ("SFTTrainer", "qwen2_5_vl", "tower"),
    "packed": ("Trainer", "qwen2_5_vl", "tower"),
    "pairs": ("DPOTrainer", "qwen2_5_vl", "tower"),
    "clips": ("SFTTrainer", "qwen3_vl", "tower"),
}
ONE_EACH = {"own": {}, "args": {"per_device_train_batch_size": 1}}
PACKED = {
    "own": {"packed": True, "tokens_per_batch": 150},
    "args": {"gradient_accumulation_steps": 8, "max_steps": 1},  # The step has every sample.
}


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["zero_3", "fsdp_2"])
def test_ranks_with_unequal_numbers_of_pictures_equal_one_process(rows, tiny, tmp_path, sharding):
    variables = beside.environment() | {"DS_ACCELERATOR": "cpu"} if sharding == "zero_3" else {}
    made, jobs = {}, {}
    for name, (kind, model_type, cut) in JOBS.items():
        if name == "clips":
            chats = made[name] = for_two_ranks(tmp_path / name, tiny(model_type))
        else:
            chats = made[name] = rows(model_type, kind == "DPOTrainer", name=name, cut=cut)
        places = {"model": str(chats.model), "store": str(chats.store)}
        options = PACKED if name == "packed" else ONE_EACH
        jobs[name] = {"kind": kind, "lora": name == "lora", **places, **options}

    script = "mm_assets_tests.kit.sharded"
    beside.on_two_ranks(script, tmp_path, sharding, json.dumps(jobs), **variables)

    for name, (kind, *_) in JOBS.items():
        chats, saved = made[name], tmp_path / name / "run"
        own = {"peft_config": lora()} if name == "lora" else {}
        alone = from_cache(
            TRAINERS[kind],
            chats,
            own | jobs[name]["own"],
            **PACKED["args"] if name == "packed" else {},
        )
        before = {key: weight.clone() for key, weight in alone.model.state_dict().items()}
        tuned = PeftModel.from_pretrained(load(chats.model), saved) if own else load(saved)
        found = {key: weight - before[key] for key, weight in tuned.state_dict().items()}
        assert_same_moves(found, trained(alone))
