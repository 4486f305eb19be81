"""Stock towers on the CPU's fast path, held to themselves in float32."""

import copy

import pytest
import torch
from torch import nn
from transformers import CLIPVisionConfig, CLIPVisionModel, SiglipVisionConfig, SiglipVisionModel

from mm_assets.encoders.cpu import blocks, onednn
from mm_assets.encoders.running import devices
from mm_assets.encoders.running.devices import within_memory
from mm_assets.encoders.transformers.parts import is_block
from mm_assets.errors import ModelError, WorkerError
from mm_assets_tests.kit.towers import error
from mm_assets_tests.kit.trial import Trial

needs_onednn = pytest.mark.skipif(not onednn.usable(torch.bfloat16), reason="no oneDNN bfloat16")
CPU = torch.device("cpu")


@needs_onednn
@pytest.mark.parametrize("tiles", [1, 3])
@pytest.mark.parametrize(
    ("kind", "config", "width"),
    [(SiglipVisionModel, SiglipVisionConfig, 48), (CLIPVisionModel, CLIPVisionConfig, 64)],
)
@torch.no_grad()
def test_a_fast_block_is_as_near_to_float32_as_stock_is(kind, config, width, tiles, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 96, "image_size": 68, "patch_size": 4}
    model = kind(config(**sizes, num_attention_heads=2, num_hidden_layers=2)).bfloat16().eval()
    pixels, calls, attend = torch.randn(tiles, 3, 68, 68).bfloat16(), [], blocks.two_products
    truth = copy.deepcopy(model).float()(pixels.float()).last_hidden_state
    stock = model(pixels).last_hidden_state
    monkeypatch.setattr(blocks, "two_products", lambda *given: calls.append(attend(*given)))

    assert blocks.speed_up(own := list(filter(is_block, model.modules())), CPU, torch.bfloat16)

    for _ in range(2):
        assert error(model(pixels).last_hidden_state, truth) < 1.2 * error(stock, truth)
    assert [list(block.forward.agrees.values()) for block in own] == [[True]] * 2
    assert len(calls) == 8 * tiles


class Odd(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)
        self.run = forward

    def forward(self, rows):
        return self.run(self, rows)


@needs_onednn
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x + m.act(m.down(m.up(x))),
        lambda m, x: m.down(m.act(m.up(x))) - x.roll(1, 0)[:1] * len(x),
        lambda m, x: x @ m.up.weight,
        lambda m, x: x[:, :2],
        lambda m, x: x.add_(m.act(m.down(m.up(x)))),
    ],
    ids=["GELU elsewhere", "tiles meet", "reads a weight", "other shape", "in place"],
)
@torch.no_grad()
def test_a_block_whose_fast_copy_differs_runs_as_stock(forward, caplog):
    torch.manual_seed(0)
    block, rows = Odd(forward).bfloat16(), torch.randn(3, 5, 8).bfloat16()
    wanted = block(rows.clone())
    blocks._noted.cache_clear()
    blocks.speed_up([block], CPU, torch.bfloat16)
    assert all(torch.equal(block(rows.clone()), wanted) for _ in range(2))
    assert list(block.forward.agrees.values()) == [False]
    assert caplog.text.count("blocks will run as stock") == 1


@needs_onednn
@torch.no_grad()
def test_wrong_attention_is_caught_though_the_first_picture_was_too_small_for_it(monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "image_size": 68, "patch_size": 4}
    config = SiglipVisionConfig(**sizes, num_attention_heads=2, num_hidden_layers=1)
    model = SiglipVisionModel(config).bfloat16().eval()
    small, large = (torch.randn(1, 3, side, side).bfloat16() for side in (16, 68))
    wanted = model(large).last_hidden_state
    monkeypatch.setattr(blocks, "two_products", lambda *given: given[-1].fill_(3))
    blocks.speed_up(list(filter(is_block, model.modules())), CPU, torch.bfloat16)

    model(small, interpolate_pos_encoding=True)

    assert all(error(model(large).last_hidden_state, wanted.float()) < 0.02 for _ in range(2))


@needs_onednn
def test_attention_keeps_a_position_bias():
    torch.manual_seed(0)
    module, parts = nn.Module(), torch.randn(3, 1, 2, 256, 8).bfloat16()
    bias = torch.randn(1, 2, 256, 256).bfloat16()
    blocks._attend(module, *parts, None, is_causal=False)
    found, _ = blocks._attend(module, *parts, None, is_causal=False, position_bias=bias)
    wanted = nn.functional.scaled_dot_product_attention(*parts.float(), bias.float())
    assert error(found, wanted.transpose(1, 2)) < 0.02


@pytest.mark.slow
@needs_onednn
@pytest.mark.parametrize(
    "model_type", ["smolvlm", "gemma3", "qwen2_5_vl", "internvl", "llava_onevision", "mistral3"]
)
def test_a_bfloat16_build_takes_every_fast_block_and_gives_nearly_the_features_of_float32(
    tiny, tmp_path, model_type, monkeypatch
):
    made, make = [], blocks.FastBlock
    monkeypatch.setattr(blocks, "FastBlock", lambda *given: made.append(make(*given)) or made[-1])
    monkeypatch.setattr(devices, "_has_bfloat16", lambda _: True)
    trial = Trial(tmp_path, tiny(model_type), precision="bfloat16")
    assert {agrees for one in made for agrees in one.agrees.values()} == {True}
    exact = {item["sample_id"]: item for item in trial.chats.cache(precision="float32")}
    for item in trial.items[1:]:
        ours, truth = (one["visual_codes_packed"] for one in (item, exact[item["sample_id"]]))
        assert error(ours.view(torch.bfloat16), truth.view(torch.float32)) < 0.1


@pytest.mark.parametrize(
    "cause",
    [
        torch.OutOfMemoryError("Tried to allocate 2 GiB"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"),
    ],
)
def test_running_out_of_memory_is_named_even_inside_a_refusal(cause):
    with (
        pytest.raises(WorkerError, match="The teacher does not fit in the memory of cuda:1"),
        within_memory("cuda:1", "The teacher", ""),
    ):
        raise ModelError("Loading fails.") from cause
