"""The proof leaves most blocks out, and still finds each fault that those could hide."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlavaModel
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMVisionMLP

from mm_assets.encoders import thinning
from mm_assets.encoders.qwen.tower import forward as own_tower
from mm_assets.encoders.transformers import encoder as general
from mm_assets.errors import ModelError
from mm_assets_tests.kit.conversations import model_of

pytestmark = pytest.mark.usefixtures("unknown_checkpoints")


@pytest.fixture(autouse=True)
def narrowed(monkeypatch):
    """As a tower of a real width is."""
    monkeypatch.setattr(thinning, "_NARROW", 4)


def prove(model):
    return model_of(model).proof(["image"])


def require_refusal(model, cause="other inputs than pixels do"):
    with pytest.raises(ModelError, match=cause):
        prove(model)


def change_output(monkeypatch, owner, name, change):
    """`change` gets the result, and then the arguments."""
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **n: change(plain(*a, **n), *a))


def test_blocks_of_one_kind_run_once_in_each_pass(tiny, monkeypatch):
    ran = []
    change_output(monkeypatch, SmolVLMVisionMLP, "forward", lambda out, *_: ran.append(1) or out)
    assert prove(tiny("smolvlm"))["blocks"] == [1, 3]
    assert len(ran) == 4, "two pictures on our side, and two conversations on the stock one"


@pytest.mark.parametrize(("model_type", "kinds"), [("qwen2_5_vl", 2), ("gemma4", 1)])
def test_windows_make_a_kind_and_an_unread_number_does_not(tiny, model_type, kinds):
    assert prove(tiny(model_type))["blocks"] == [kinds, 3]


@pytest.mark.parametrize("number", [0, 1, 2], ids=["window", "full", "later window"])
def test_one_block_that_attends_across_pictures(tiny, monkeypatch, number):
    """The last is called as the first is, until a row has two pictures."""
    forward = qwen.Qwen2_5_VisionTransformerPretrainedModel.forward

    def join(_, given, named):
        return given, named | {"cu_seqlens": named["cu_seqlens"][[0, -1]]}

    def leaking(self, pixels, grid_thw, **named):
        hook = join if len(grid_thw) > 1 else lambda *_: None
        with self.blocks[number].register_forward_pre_hook(hook, with_kwargs=True):
            return forward(self, pixels, grid_thw, **named)

    monkeypatch.setattr(qwen.Qwen2_5_VisionTransformerPretrainedModel, "forward", leaking)
    require_refusal(tiny("qwen2_5_vl"))


def test_a_forward_that_reads_another_layer_than_the_features_have(tiny, monkeypatch):
    forward = LlavaModel.forward

    def deeper(self, *given, **named):
        return forward(self, *given, **named | {"vision_feature_layer": -1})

    monkeypatch.setattr(LlavaModel, "forward", deeper)
    require_refusal(tiny("llava"))


def test_deepstack_levels_that_change_places(tiny, monkeypatch):
    def swap(rows, *_):
        return rows | {"deepstack_0": rows["deepstack_1"], "deepstack_1": rows["deepstack_0"]}

    change_output(monkeypatch, general.AnyEncoder, "encode", swap)
    require_refusal(tiny("qwen3_omni_moe_thinker"))


def test_tiles_out_of_order(tiny, monkeypatch):
    def swap(one, *_):
        pixels = one.tensors["pixel_values"].clone()
        pixels[:, [0, 1]] = pixels[:, [1, 0]]
        return replace(one, tensors=one.tensors | {"pixel_values": pixels})

    change_output(monkeypatch, general.AnyEncoder, "prepare", swap)
    require_refusal(tiny("smolvlm"))


def test_a_nan_in_a_block_that_is_left_out(tiny, tmp_path):
    model = shutil.copytree(tiny("smolvlm"), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.vision_model.encoder.layers.2.mlp.fc1.weight"][3, 4] = torch.nan
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    require_refusal(model, "values that are not finite")


def test_a_weight_that_one_side_loads_wrongly_in_a_block_that_is_left_out(tiny, monkeypatch):
    def spoil(_, encoder, *__):
        encoder.blocks[2].mlp.fc2.weight[0, -1] += 100

    change_output(monkeypatch, general.AnyEncoder, "__init__", spoil)
    require_refusal(tiny("smolvlm"))


def test_columns_that_one_side_loads_in_the_wrong_order(tiny, tmp_path, monkeypatch):
    """The narrowed layer reads neither, and weights of few digits have one sum in any order."""
    model = shutil.copytree(tiny("smolvlm"), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    name = "model.vision_model.encoder.layers.0.mlp.fc2.weight"
    weights[name] = (weights[name] * 256).round() / 256
    save_file(weights, model / "model.safetensors", {"format": "pt"})

    def swap(_, encoder, *__):
        layer = encoder.blocks[0].mlp.fc2
        layer.weight.data = torch.cat([layer.weight[:, :4], layer.weight[:, 4:].flip(1)], 1)

    change_output(monkeypatch, general.AnyEncoder, "__init__", swap)
    require_refusal(model)


def test_our_own_tower_with_a_fault_in_its_last_block(tiny, monkeypatch):
    make = own_tower._Block.__init__

    def misread(self, config, weights, name, options):
        make(self, config, weights, name.replace("blocks.2", "blocks.1"), options)

    monkeypatch.setattr(own_tower._Block, "__init__", misread)
    require_refusal(tiny("qwen3_vl"))


def test_a_slight_difference_is_left_to_the_whole_tower(tiny, monkeypatch):
    def drift(rows, *_):
        return rows + 1e-4 * rows.mean(0) * (len(rows) > 1)

    change_output(monkeypatch, LlavaMultiModalProjector, "forward", drift)
    measured = prove(tiny("llava"))
    assert 1e-5 < measured["error"] < 1e-3
    assert "blocks" not in measured
