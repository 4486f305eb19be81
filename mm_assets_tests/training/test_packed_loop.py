"""`collate_packed` in a loop of one's own, for any model that keeps packed samples apart."""

import pytest
import torch

from mm_assets import collate, collate_packed, freeze_tower, model_inputs, open_cache
from mm_assets.errors import ModelError
from mm_assets_tests.kit.trainers import load


def items_and_model(chats):
    return list(open_cache(chats.store, "all")), load(chats.model)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((name, {}) for name in ("qwen2_5_vl", "qwen3_vl", "idefics3", "smolvlm")),
        ("qwen2_5_vl", {"cut": "tower"}),
    ],
)
def test_packed_logits_are_those_of_each_sample_alone(built_rows, model_type, settings):
    items, model = items_and_model(built_rows(model_type, **settings))
    freeze_tower(model, **settings)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with torch.inference_mode():
        alone = [model(**model_inputs(model, *collate([item], 0))).logits[0] for item in items]
    for some in ([1, 3], [0, 1], range(8), [2]):
        batch = collate_packed([items[number] for number in some])
        output = model(**model_inputs(model.train(), *batch))
        expected = torch.cat([alone[number] for number in some])
        torch.testing.assert_close(output.logits[0], expected, atol=1e-4, rtol=1e-4)
    assert all(module.training for module in model.modules())
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("model_type", "cause"), [("gemma3", "the one before"), ("qwen3_5", "causal_conv1d")]
)
def test_a_model_whose_samples_would_meet_is_refused_every_time(built_rows, model_type, cause):
    items, model = items_and_model(built_rows(model_type))
    for some in (items, items[:2]):
        with torch.inference_mode(), pytest.raises(ModelError, match=f"packed: .*{cause}"):
            model_inputs(model, *collate_packed(some))
    assert model(**model_inputs(model, *collate(items, 0))).loss.isfinite()


def test_passing_on_text_does_not_vouch_for_pictures(built_rows):
    items, model = items_and_model(built_rows("gemma3"))
    model_inputs(model, *collate_packed([items[1], items[3]]))
    with pytest.raises(ModelError, match="the one before"):
        model_inputs(model, *collate_packed([items[1], items[0]]))
