"""Pictures go through a stock tower together, and come out as they do alone."""

import numpy as np
import pytest
import torch
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForImageTextToText, AutoProcessor

from mm_assets.conversation import Media
from mm_assets.encoders.running.batching import encode_images
from mm_assets.encoders.transformers import encoder as general
from mm_assets_tests.kit.conversations import model_of
from mm_assets_tests.kit.towers import error, job_for, noise

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
PICTURES = [noise(*size, seed) for seed, size in enumerate([(64, 96), (200, 56)] * 3)]
OF_ALL_SIZES = [noise(*size, 7) for size in [(180, 180), (70, 150), (150, 70), (320, 100)]]


def encoded(model, device="cpu", pictures=PICTURES, max_patches=10**6, encoder=None):
    """The encoder, and each picture's features."""
    family = model_of(model, precision="float32").family
    encoder, jobs = encoder or family.load_encoder(device), []
    for number, picture in enumerate(pictures):
        one = family.geometry.sizing(*picture.size, "observation", None)
        jobs.append(job_for(picture, one.request(Media("", sha256=str(number)), "visual")))
    found = dict(encode_images(encoder, jobs, device=device, max_patches=max_patches, threads=2))
    rows = (found[bytes.fromhex(job.request.key)]["codes"] for job in jobs)
    return encoder, [torch.from_numpy(one.view(np.float32)) for one in rows]


@torch.no_grad()
def require_stock(model, features, allowed=1e-5, pictures=PICTURES):
    processor = AutoProcessor.from_pretrained(model)
    stock = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    for picture, found in zip(pictures, features, strict=True):
        inputs = processor(text=processor.image_token, images=[picture], return_tensors="pt")
        inputs = {n: value for n, value in inputs.items() if n.startswith(("pixel", "image"))}
        output = stock.get_image_features(**inputs, return_dict=True).pooler_output
        wanted = torch.cat([piece.view(-1, piece.shape[-1]) for piece in output])
        assert error(found, wanted) < allowed


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.cuda, needs_cuda])]
)
@pytest.mark.parametrize(
    ("model_type", "count", "stacks"),
    [("llava", 1, True), ("qwen2_5_vl", 1, True), ("mistral3", 6, False)],
)
def test_pictures_take_as_few_passes_as_pay(tiny, monkeypatch, model_type, count, stacks, device):
    """Mistral's would cost more together."""
    model, passes, run = tiny(model_type), [], general.run_tower
    monkeypatch.setattr(general, "run_tower", lambda *given: passes.append(1) or run(*given))

    encoder, _ = encoded(model, device)
    assert encoder.stacks is stacks
    passes.clear()
    _, features = encoded(model, device, encoder=encoder)

    assert len(passes) == count
    require_stock(model, features, 1e-5 if device == "cpu" else 1e-2)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda pixels: pixels.flip(0),
        lambda pixels: pixels[:1],
        lambda pixels: pixels.squeeze(0)[None],
    ],
    ids=["reorders", "drops", "fails"],
)
def test_a_tower_that_cannot_take_several_gets_them_alone(tiny, monkeypatch, spoil):
    model, run = tiny("llava"), general.run_tower

    def spoilt(model, tensors):
        return run(model, tensors | {"pixel_values": spoil(tensors["pixel_values"])})

    monkeypatch.setattr(general, "run_tower", spoilt)
    encoder, _ = encoded(model, pictures=PICTURES[:1] * 2)
    assert encoder.stacks is None, "equal pictures prove nothing"
    _, features = encoded(model, encoder=encoder)
    assert encoder.stacks is False
    require_stock(model, features)


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_5", "glm4v", "gemma4", "internvl"])
def test_pictures_of_any_sizes_take_one_pass(tiny, monkeypatch, model_type):
    passes, run = [], general.run_tower
    monkeypatch.setattr(general, "run_tower", lambda *given: passes.append(1) or run(*given))
    encoder, _ = encoded(tiny(model_type), pictures=[*PICTURES[:2], noise(100, 100, 9)])
    passes.clear()
    _, features = encoded(tiny(model_type), pictures=OF_ALL_SIZES, encoder=encoder)

    assert len(passes) == 1
    require_stock(tiny(model_type), features, pictures=OF_ALL_SIZES)


@pytest.mark.parametrize("fault", ["first grid", "ascending", "descending", "one sequence"])
def test_a_tower_that_confuses_sizes_gets_each_size_apart(tiny, monkeypatch, fault):
    model, run = tiny("qwen2_vl"), general.run_tower

    def spoilt(model, tensors):
        pixels, grids = tensors["pixel_values"], tensors["image_grid_thw"]
        sizes = grids.prod(1)
        if len(sizes.unique()) > 1 and fault == "first grid":
            grids = grids[:1].expand_as(grids)
        elif len(sizes.unique()) > 1 and fault == "one sequence":
            grids = torch.tensor([[1, len(pixels) // 2, 2]])
        else:
            order = sizes.argsort(stable=True, descending=fault == "descending")
            pixels = torch.cat([pixels.split(sizes.tolist())[n] for n in order])
            grids = grids[order]
        return run(model, {"pixel_values": pixels, "image_grid_thw": grids})

    monkeypatch.setattr(general, "run_tower", spoilt)
    encoder, _ = encoded(model, pictures=PICTURES[:2])
    _, features = encoded(model, encoder=encoder)
    assert (encoder.stacks, *encoder.mixes.values()) == (True, False)
    require_stock(model, features)


def test_a_trial_of_several_sizes_does_not_vouch_for_one_size(tiny, monkeypatch):
    model, run = tiny("qwen2_vl"), general.run_tower

    def spoilt(model, tensors):
        pixels, grids = tensors["pixel_values"], tensors["image_grid_thw"]
        if len(grids.unique(dim=0)) == 1:
            pixels = torch.cat(pixels.chunk(len(grids))[::-1])
        return run(model, tensors | {"pixel_values": pixels})

    monkeypatch.setattr(general, "run_tower", spoilt)
    encoder, _ = encoded(model, pictures=[PICTURES[0], OF_ALL_SIZES[0]])
    assert (encoder.stacks, *encoder.mixes.values()) == (None, True)
    _, features = encoded(model, pictures=PICTURES[::2], encoder=encoder)
    require_stock(model, features, pictures=PICTURES[::2])


def by_its_documentation(queries, keys, values, bounds, _, longest, __, *, scale):
    assert (bounds.dtype, longest) == (torch.int32, bounds.diff().max())
    owners = torch.bucketize(torch.arange(len(queries)), bounds, right=True)
    by_head = (one.transpose(0, 1) for one in (queries, keys, values))
    mask = owners[:, None] == owners
    return scaled_dot_product_attention(*by_head, mask, scale=scale).transpose(0, 1)


def across_pictures(queries, keys, values, bounds, *_, scale):
    whole = bounds[[0, -1]]
    return by_its_documentation(queries, keys, values, whole, None, len(keys), None, scale=scale)


@pytest.mark.parametrize(
    ("model_type", "kernel", "trusted"),
    [
        ("qwen2_5_vl", by_its_documentation, True),
        ("qwen3_5", by_its_documentation, True),
        ("glm4v", by_its_documentation, True),
        ("qwen2_5_vl", across_pictures, False),
        ("qwen2_5_vl", varlen.varlen_attn, False),  # A CPU has none.
        ("llava", by_its_documentation, False),
    ],
)
def test_one_attention_kernel_takes_a_batch_if_it_is_right(
    tiny, monkeypatch, model_type, kernel, trusted
):
    calls = []
    monkeypatch.setattr(varlen, "varlen_attn", lambda *a, **n: calls.append(1) or kernel(*a, **n))
    encoder, _ = encoded(tiny(model_type))
    assert encoder.try_varlen() is trusted
    calls.clear()
    _, features = encoded(tiny(model_type), encoder=encoder)
    assert len(calls) == trusted * len(encoder.blocks)
    require_stock(tiny(model_type), features)


@pytest.mark.cuda
@needs_cuda
def test_a_recent_gpu_gives_qwen_that_kernel(tiny):
    if torch.cuda.get_device_capability(0)[0] < 8:
        pytest.skip("this GPU is too old for it")
    assert model_of(tiny("qwen2_5_vl")).family.load_encoder("cuda:0").has_varlen


def test_a_small_picture_counts_as_a_tile_so_that_few_are_held(tiny, monkeypatch):
    sizes, encode = [], general.AnyEncoder.encode
    monkeypatch.setattr(
        general.AnyEncoder, "encode", lambda *given: sizes.append(len(given[1])) or encode(*given)
    )
    encoded(tiny("llava"), max_patches=4096)
    assert sorted(sizes) == [2, 4]
