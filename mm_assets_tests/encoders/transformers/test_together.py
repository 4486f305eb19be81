"""Pictures of one layout go through a stock tower together, and come out as they do alone."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from mm_assets.encoders.running.batching import ImageJob, encode_images
from mm_assets.encoders.transformers import encoder as general
from mm_assets_tests.kit.conversations import model_of
from mm_assets_tests.kit.tiny import write_tiny
from mm_assets_tests.kit.towers import error, noise

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
PICTURES = [noise(*size, seed) for seed, size in enumerate([(64, 96), (200, 56)] * 3)]


def encoded(model, device="cpu"):
    """The encoder, and each picture's features."""
    family = model_of(model, precision="float32").family
    encoder, jobs = family.load_encoder(device), []
    for number, picture in enumerate(PICTURES):
        one = family.geometry.sizing(*picture.size, "observation", None)
        jobs.append(ImageJob(bytes([number]), picture.copy, one.steps, one.grid, one.positions))
    found = dict(encode_images(encoder, jobs, device=device, max_patches=10**6, threads=2))
    return encoder, [torch.from_numpy(found[job.key]["codes"].view(np.float32)) for job in jobs]


@torch.no_grad()
def require_stock(model, features, allowed=1e-5):
    processor = AutoProcessor.from_pretrained(model)
    stock = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    for picture, found in zip(PICTURES, features, strict=True):
        inputs = processor.image_processor([[picture]], return_tensors="pt")
        (wanted,) = stock.get_image_features(**inputs, return_dict=True).pooler_output
        assert error(found, wanted) < allowed


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.cuda, needs_cuda])]
)
@pytest.mark.parametrize(("model_type", "layouts"), [("llava", 1), ("qwen2_5_vl", 2)])
def test_each_layout_takes_one_pass(tmp_path, monkeypatch, model_type, layouts, device):
    model, passes, run = write_tiny(model_type, tmp_path), [], general.run_tower
    monkeypatch.setattr(general, "run_tower", lambda *given: passes.append(1) or run(*given))

    _, features = encoded(model, device)

    require_stock(model, features, 1e-5 if device == "cpu" else 1e-2)
    assert len(passes) == layouts + len(PICTURES) // layouts, "with the first ones alone too"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda pixels: pixels.flip(0),
        lambda pixels: pixels[:1],
        lambda pixels: pixels.squeeze(0)[None],
    ],
    ids=["reorders", "drops", "fails"],
)
def test_a_tower_that_cannot_take_several_gets_them_alone(tmp_path, monkeypatch, spoil):
    model, run = write_tiny("llava", tmp_path), general.run_tower

    def spoilt(model, tensors):
        return run(model, tensors | {"pixel_values": spoil(tensors["pixel_values"])})

    monkeypatch.setattr(general, "run_tower", spoilt)
    encoder, features = encoded(model)
    assert encoder.stacks is False
    require_stock(model, features)
