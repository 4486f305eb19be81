from itertools import pairwise

import pytest
import torch
from torch.nn.attention import varlen

from mm_assets.encoders.cpu.tile_threads import TileThreads
from mm_assets.encoders.qwen.tower import attention
from mm_assets.encoders.qwen.tower import forward as tower
from mm_assets.encoders.qwen.tower.layers import TensorOptions
from mm_assets_tests.kit.towers import encode, error, noise, reference

IMAGES = [noise(96, 160), noise(32, 32), noise(288, 64)]
BFLOAT16 = TensorOptions(torch.device("cpu"), torch.bfloat16)


def mix_on_cpu(qkv):
    """With rotations that change nothing."""
    turns = torch.ones(len(qkv), qkv.shape[-1] // 2, dtype=torch.complex64)
    with torch.inference_mode():
        mixer = attention.attention_for(
            reference().config, BFLOAT16, TileThreads(1, None), [len(qkv)], turns
        )
        mixer.put(slice(None), qkv)
        return mixer.mix()


def exact(qkv):
    queries, keys, values = qkv.double().permute(1, 2, 0, 3)
    return ((queries @ keys.mT).softmax(-1) @ values).transpose(0, 1).flatten(1).float()


@pytest.mark.parametrize("sharpness", [0, 0.1, 3, 6, 12, 100])
@pytest.mark.parametrize("offset", [0, 16])
def test_flat_sharp_and_shifted_scores_all_give_softmax(sharpness, offset):
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(64, 3, 2, 24, generator=generator)
    qkv[:, 0] *= sharpness
    # Keys whose mean is exact in bfloat16, so that any error comes from the weights.
    half = (qkv[:32, 1] * 8).round() / 8
    qkv[:, 1] = torch.cat([half, -half]) + offset
    qkv = qkv.bfloat16()
    assert (mix_on_cpu(qkv) - exact(qkv)).abs().max() < 0.03


def _varlen_by_its_documentation(
    queries, keys, values, bounds, _, longest, __, *, scale, num_splits=None
):
    assert num_splits == 1
    assert bounds.dtype == torch.int32
    assert longest == bounds.diff().max()
    qkv = torch.stack([queries * scale, keys, values], dim=1)
    mixed = [exact(qkv[start:stop]) for start, stop in pairwise(bounds.tolist())]
    return torch.cat(mixed).view(queries.shape).to(queries.dtype)


def _varlen_that_mixes_images(queries, keys, values, *_, scale):
    return exact(torch.stack([queries, keys, values], dim=1)).view(queries.shape)


@pytest.mark.parametrize(
    ("kernel", "trusted"),
    [
        (_varlen_by_its_documentation, True),
        (_varlen_that_mixes_images, False),
        (varlen.varlen_attn, False),
    ],
    ids=["right", "wrong", "absent"],
)
def test_the_gpu_arrangement_uses_a_variable_length_kernel_only_if_it_is_right(
    monkeypatch, kernel, trusted
):
    def as_on_a_gpu(config, options, crew, lengths, turns):
        usable = attention._has_varlen.__wrapped__(options, config.head_size)
        assert usable == trusted
        return attention._WholeBatch(lengths, turns, usable)

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    monkeypatch.setattr(tower, "attention_for", as_on_a_gpu)
    monkeypatch.setattr(tower, "TileThreads", lambda *_: TileThreads(1, None))
    assert error(encode(reference().encoder(), IMAGES), reference().features(IMAGES)) < 1e-5


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_recent_gpu_has_the_variable_length_kernel():
    if torch.cuda.get_device_capability(0)[0] < 8:
        pytest.skip("this GPU is too old for it")
    assert attention._has_varlen(TensorOptions(torch.device("cuda:0"), torch.bfloat16), 72)
