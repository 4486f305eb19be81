"""Our arithmetic, held to qwen-vl-utils and to transformers' processors."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from qwen_vl_utils import vision_process
from transformers import Idefics3ImageProcessor
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from mm_assets.encoders.interface import SIZING_SETTINGS, Step
from mm_assets.encoders.qwen.geometry import QwenGeometry
from mm_assets.encoders.tiles import TileGeometry
from mm_assets.errors import RowRejected
from mm_assets.settings.fields import CAPS, Settings

GRID16 = "understanding_input_grid16_target"
sides = st.integers(1, 80) | st.integers(1, 6000)
bounds = st.sampled_from([(4096, 16777216), (65536, 16777216), (1024, 50_000), (1, 1024)])


def checkpoint(**images):
    """With this image processor, and nothing else."""
    saved = {"image_processor": {"patch_size": 16, **images}}
    return SimpleNamespace(config={"vision_config": {}}, optional_json=lambda _: saved)


def qwen(least=4096, most=16777216, **changes):
    own = checkpoint(min_pixels=least, max_pixels=most)
    return QwenGeometry(own, Settings(**{"profile": "legacy_cap_qwen", **changes}))


@settings(max_examples=400)
@given(sides, sides, st.sampled_from(CAPS), bounds)
@example(2000, 10, 960, (4096, 16777216))
@example(1000, 5, 64, (4096, 16777216))
def test_the_legacy_profile_resizes_as_qwen_vl_utils_and_then_the_processor(
    width, height, cap, limits
):
    scale = min(1, cap / max(width, height))
    capped = max(1, round(height * scale)), max(1, round(width * scale))
    try:
        middle = vision_process.smart_resize(*capped, factor=28)
        final = smart_resize(*middle, 32, *limits)
    except ValueError:
        with pytest.raises(RowRejected, match="extreme_aspect_ratio"):
            qwen(*limits).sizing(width, height, "observation", cap)
        return
    sizing = qwen(*limits).sizing(width, height, "generated_state", cap)
    assert [size[::-1] for size in sizing.sizes.values()] == [
        (height, width),
        capped,
        middle,
        final,
    ]
    assert sizing.grid == (1, final[0] // 16, final[1] // 16)
    assert sizing.positions == final[0] * final[1] // 32**2


@settings(max_examples=400)
@given(sides, sides, bounds)
@example(2000, 10, (4096, 16777216))
def test_an_uncapped_observation_goes_straight_to_the_processor(width, height, limits):
    geometry = qwen(*limits, profile=GRID16)
    try:
        final = smart_resize(height, width, 32, *limits)[::-1]
    except ValueError:
        with pytest.raises(RowRejected, match="extreme_aspect_ratio"):
            geometry.sizing(width, height, "observation", None)
        return
    steps = geometry.sizing(width, height, "observation", None).steps
    assert steps == (() if final == (width, height) else (Step("processor", *final),))


def test_a_generated_state_is_centred_on_the_canvas_however_thin():
    geometry = qwen(profile=GRID16, target_canvas_size=250, target_background=7)
    assert geometry.caps == (None,)
    assert geometry.sizing(3000, 2, "generated_state", None).steps == (
        Step("pillow", 250, 1),
        Step("canvas", 250, 250, 7),
        Step("processor", 256, 256),
    )


def test_caps_start_at_the_largest_that_is_allowed():
    assert qwen(max_long_edge=200).caps == (192, 160, 128, 96, 64)


def test_the_aspect_ratio_limit_is_a_setting():
    assert qwen(max_aspect_ratio=500).sizing(900, 2, "observation", 960).positions == 28
    with pytest.raises(RowRejected, match=r"300x100 reaches a ratio of 3\.0"):
        qwen(max_aspect_ratio=2).sizing(300, 100, "observation", 960)


@pytest.mark.parametrize("profile", ["legacy_cap_qwen", GRID16])
def test_geometry_reads_no_setting_that_is_in_no_key(profile):
    read = set()

    class Watched(Settings):
        def __getattribute__(self, name):
            if name in Settings.model_fields:
                read.add(name)
            return super().__getattribute__(name)

    watched = Watched(profile=profile)
    read.clear()
    geometry = QwenGeometry(checkpoint(), watched)
    geometry.sizing(100, 50, "generated_state", geometry.caps[0])
    geometry.describe()
    assert read | {"max_long_edge"} == {*SIZING_SETTINGS, "min_pixels", "max_pixels"}


@settings(max_examples=300)
@given(
    sides, sides, st.sampled_from([(512, 2048), (364, 1456), (384, 1536), (512, 5000), (64, 50)])
)
def test_idefics3_cuts_as_many_tiles_as_its_processor(width, height, sizes):
    tile, longest = sizes
    own = checkpoint(size={"longest_edge": longest}, max_image_size={"longest_edge": tile})
    geometry = TileGeometry(own, Settings(image_splitting=True, max_aspect_ratio=10**6))
    sizing = geometry.sizing(width, height, "observation", None)

    class SizesOnly(Idefics3ImageProcessor):
        def resize(self, image, size, **options):
            return size.width, size.height

    scaled = get_resize_output_image_size(torch.empty(height, width, device="meta"), longest)
    final = SizesOnly().resize_for_vision_encoder(torch.empty(scaled, device="meta"), tile)
    assert sizing.sizes["scaled"] == scaled[::-1]
    assert sizing.sizes["final"] == final
    pieces = final[0] * final[1] // tile**2
    assert sizing.grid[0] == (1 if pieces == 1 else pieces + 1)
