import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from qwen_vl_utils import fetch_image
from transformers import Qwen2VLImageProcessor

from mm_assets.conversation import Request
from mm_assets.encoders.interface import Step
from mm_assets.encoders.pixels import bicubic
from mm_assets.encoders.pixels.recipes import apply_steps, final_pixels
from mm_assets.encoders.running.pools import torch_pool
from mm_assets_tests.kit.towers import noise, reference

BICUBIC = Image.Resampling.BICUBIC
sides = st.integers(96, 260)


@pytest.fixture(scope="module")
def on_one_core():
    """Runs a function as a decode thread would."""
    with torch_pool(1, 1, "test") as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.mark.parametrize(
    ("size", "capped"),
    [((407, 405), None), ((1300, 700), (960, 517)), ((9, 150), None), ((448, 224), None)],
)
def test_patches_are_those_of_qwen_vl_utils_and_the_processor(on_one_core, size, capped):
    image = noise(*size)
    legacy = fetch_image({"image": image.resize(capped, BICUBIC) if capped else image})
    processor = Qwen2VLImageProcessor(patch_size=16, do_rescale=False, do_normalize=False)
    wanted = processor(legacy, return_tensors="pt")
    _, down, across = wanted.image_grid_thw[0].tolist()
    steps = [Step("pillow", *capped)] if capped else []
    steps += [Step("pillow", *legacy.size), Step("processor", 16 * across, 16 * down)]
    request = Request("image", "", {"steps": steps}, (1, down, across), down * across // 4)

    patches = on_one_core(reference().encoder().prepare, image, request)

    assert apply_steps(image, steps).tobytes() == legacy.tobytes()
    first_frame = wanted.pixel_values.view(-1, 3, 2, 16, 16)[:, :, 0]
    assert patches.dtype == torch.uint8
    assert torch.equal(patches.float(), first_frame.permute(0, 2, 3, 1).flatten(1).float())


def test_a_canvas_centres_the_picture_with_offsets_rounded_down():
    image = noise(5, 2)
    wanted = np.full((7, 8, 3), 77, np.uint8)
    wanted[2:4, 1:6] = image
    steps = [Step("canvas", 8, 7, 77)]
    assert np.array_equal(apply_steps(image, steps), wanted)
    assert np.array_equal(final_pixels(image, steps), wanted)


def test_a_step_that_no_geometry_makes_is_a_bug():
    with pytest.raises(ValueError, match="lanczos"):
        final_pixels(noise(9, 9), [Step("lanczos", 8, 8)])


@settings(max_examples=40)
@given(size=st.tuples(sides, sides), target=st.tuples(sides, sides), harsh=st.booleans())
@example(size=(2304, 100), target=(96, 100), harsh=True)
@example(size=(100, 11000), target=(96, 960), harsh=False)
@example(size=(200, 200), target=(190, 180), harsh=False)
@example(size=(200, 200), target=(190, 179), harsh=False)
@example(size=(900, 700), target=(896, 728), harsh=True)
def test_the_fast_resize_gives_pillows_bytes(on_one_core, size, target, harsh):
    image = noise(*size).point(lambda level: 255 * (level > 127)) if harsh else noise(*size)
    resized = on_one_core(bicubic.resize, image, target)
    assert resized.tobytes() == image.resize(target, BICUBIC).tobytes()


def test_the_fast_resize_is_in_use_with_the_pillow_that_it_follows():
    pytest.importorskip("PIL", minversion="13")
    assert bicubic._agrees_with_pillow()


def test_a_pillow_that_resizes_otherwise_does_its_own_resizing(monkeypatch):
    real = Image.Image.resize
    monkeypatch.setattr(
        Image.Image, "resize", lambda image, size, _: real(image, size, Image.Resampling.LANCZOS)
    )
    monkeypatch.setattr(bicubic, "_agrees_with_pillow", bicubic._agrees_with_pillow.__wrapped__)
    image = noise(150, 150)
    assert bicubic.resize(image, (140, 140)) == image.resize((140, 140), BICUBIC)


def test_the_steps_before_the_processor_need_no_torch():
    code = (
        "import sys; from PIL import Image; from mm_assets.encoders.interface import Step;"
        "from mm_assets.encoders.pixels.recipes import apply_steps;"
        "apply_steps(Image.new('RGB', (200, 200)), [Step('pillow', 196, 196)]);"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
