import copy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from mm_assets.encoders.cpu import attention as cpu_attention
from mm_assets.encoders.cpu import onednn
from mm_assets.encoders.cpu.tile_threads import TileThreads
from mm_assets.encoders.qwen.tower import attention
from mm_assets.encoders.qwen.tower import forward as tower
from mm_assets.encoders.uniar.encoder import UniAREncoder
from mm_assets.errors import ModelError
from mm_assets_tests.kit.towers import HEADS, encode, error, noise, reference, request_for

# Smaller and larger than the table of learned positions, and not square.
IMAGES = [noise(96, 160), noise(32, 32), noise(288, 64), noise(96, 160, seed=1)]
TOLERANCES = [("float32", 1e-5), ("bfloat16", 0.015)]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")
DEVICES = [
    "cpu",
    pytest.param("cuda:0", marks=[pytest.mark.cuda, needs_cuda]),
    pytest.param("mps", marks=needs_mps),
]


@pytest.fixture
def fresh_probes():
    onednn.usable.cache_clear()
    yield
    onednn.usable.cache_clear()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "tolerance"), TOLERANCES)
def test_features_are_those_of_transformers(device, precision, tolerance):
    features = encode(reference().encoder(precision=precision, device=device), IMAGES)
    assert features.dtype == getattr(torch, precision)
    assert error(features, reference().features(IMAGES)) < tolerance


def test_activation_and_rotary_base_come_from_the_config():
    other = reference("gelu", 100.0)
    assert error(encode(other.encoder(), IMAGES), other.features(IMAGES)) < 1e-5


def test_bfloat16_is_as_close_to_float32_as_the_stock_model_is():
    stock = replace(reference(), model=copy.deepcopy(reference().model).bfloat16())
    stock.model.rotary_emb = reference().model.rotary_emb
    truth = reference().features(IMAGES)
    ours = encode(reference().encoder(precision="bfloat16"), IMAGES)
    assert error(ours, truth) < 1.05 * error(stock.features(IMAGES), truth)


@pytest.mark.parametrize("device", DEVICES)
def test_codes_are_the_signs_of_each_head_packed_by_position_then_level(device):
    states = reference().run(IMAGES).hidden_states
    levels = []
    for head, state in zip(HEADS, (states[-1], states[1], states[3]), strict=True):
        norm, up, down = (
            [reference().weights[f"{head}.{layer}.{part}"] for part in ("weight", "bias")]
            for layer in ("norm", "linear_fc1", "linear_fc2")
        )
        hidden = functional.linear(functional.layer_norm(state, (48,), *norm, 1e-6), *up)
        levels.append(functional.linear(functional.gelu(hidden), *down).view(-1, 4, 16))
    values = torch.stack(levels, dim=1).flatten(1).numpy()

    codes = encode(reference().encoder(UniAREncoder, device=device), IMAGES).numpy()

    clear = np.abs(values) > 1e-4
    assert clear.mean() > 0.99
    assert np.array_equal(np.unpackbits(codes, axis=1)[clear], (values > 0)[clear])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.01)])
def test_an_image_does_not_depend_on_its_batch_mates(device, precision, tolerance):
    encoder = reference().encoder(precision=precision, device=device)
    alone = torch.cat([encode(encoder, [image]) for image in IMAGES])
    assert error(encode(encoder, IMAGES), alone.float()) < tolerance


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize(("precision", "tolerance"), TOLERANCES)
def test_any_number_of_cores_and_any_tiling_give_the_same(
    monkeypatch, threads, precision, tolerance
):
    monkeypatch.setattr(tower, "TileThreads", lambda *_: TileThreads(threads, 20))
    monkeypatch.setattr(attention, "_TASK_ROWS", 70)
    monkeypatch.setattr(cpu_attention, "_TILE_SCORES", 1000)
    encoder = reference().encoder(precision=precision)
    for images in (IMAGES, [noise(32, 32)]):
        assert error(encode(encoder, images), reference().features(images)) < tolerance


def _missing(*_):
    raise AttributeError("'_OpNamespace' 'mkldnn' object has no attribute '_linear_pointwise'")


def _unsupported(*_):
    raise RuntimeError("mkldnn_linear: bf16 path needs the cpu support avx512bw")


@pytest.mark.parametrize(
    ("name", "broken"),
    [("linear", _missing), ("pack", _unsupported), ("linear_onto", lambda residual, *_: residual)],
)
@pytest.mark.parametrize(("precision", "tolerance"), TOLERANCES)
def test_a_missing_or_wrong_private_operator_is_left_alone(
    monkeypatch, fresh_probes, name, broken, precision, tolerance
):
    monkeypatch.setattr(onednn, name, broken)
    features = encode(reference().encoder(precision=precision), IMAGES)
    assert error(features, reference().features(IMAGES)) < tolerance


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_fast_operators_are_used_where_the_cpu_has_them(precision):
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("this CPU has no AVX-512 bfloat16")
    assert onednn.usable(getattr(torch, precision))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_values_that_are_not_finite_never_become_codes(precision, value):
    name = "blocks.1.attn.qkv.weight"
    damaged = reference().weights[name].clone()
    damaged[3, 3] = value
    encoder = reference().encoder(UniAREncoder, precision, **{name: damaged})
    with pytest.raises(ModelError, match="not finite"):
        encode(encoder, IMAGES)


def test_pixels_that_do_not_fill_their_grids_are_a_bug():
    encoder, request = reference().encoder(), request_for(noise(96, 96))
    with pytest.raises(ValueError, match="60 patches"):
        encoder.encode([encoder.prepare(IMAGES[0], request)], [request])


@pytest.mark.slow
def test_the_encoders_import_neither_transformers_nor_torchvision():
    code = (
        "import sys, mm_assets.encoders.uniar.encoder, mm_assets.encoders.qwen.tower.forward;"
        "print({'transformers', 'torchvision'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
