"""The type that features are computed in, and the one that they are stored in."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mm_assets import collate, unpack_codes
from mm_assets.errors import SettingsError
from mm_assets.reader.batches import as_features
from mm_assets.store.formats.features import as_float32, convert
from mm_assets_tests.kit.chats import Chats
from mm_assets_tests.kit.trial import ROWS, Trial


def features(cache):
    codes = collate(list(cache), 0)[1]
    return torch.cat([codes.tensor, *codes.extras.values()], dim=1)


@given(st.integers(0, 2**32), st.integers(1, 100), st.sampled_from([0, 1e-20, 1, 1e30]))
def test_int8_is_within_half_a_step_of_each_value(seed, width, scale):
    values = (
        np.random.default_rng(seed).standard_cauchy((3, width)).clip(-1e6, 1e6) * scale
    ).astype("f4")

    data = convert(values.tobytes(), "float32", "int8", width)

    found = as_float32(data, "int8", width)
    for start in range(0, width, 32):
        group = slice(start, start + 32)
        largest = np.abs(values[:, group]).max(axis=1, keepdims=True)
        assert (np.abs(found - values)[:, group] <= 1.01 * largest / 254).all()
    packed = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(3, -1)
    assert torch.equal(as_features(packed, "int8", [width]), torch.from_numpy(found).bfloat16())


@pytest.mark.parametrize("model_type", ["qwen3_vl", "gemma3"])
def test_changing_to_int8_encodes_nothing_and_gives_what_a_new_store_would(
    tiny, tmp_path, model_type
):
    trial = Trial(tmp_path, tiny(model_type), precision="bfloat16")
    chats, wide, loss = trial.chats, trial.cache, trial.cached_loss(range(4)).item()

    small = chats.cache(feature_dtype="int8")

    assert chats.result["images_encoded"] == 0
    assert chats.build(feature_dtype="int8", store=tmp_path / "new")["release"] == small.release
    sizes = [sum(item["visual_codes_packed"].numel() for item in one) for one in (small, wide)]
    assert sizes[0] <= 0.55 * sizes[1]
    assert 0 < (features(small) - features(wide)).norm() < 0.01 * features(wide).norm()
    trial.items = list(small)
    assert trial.cached_loss(range(4)).item() == pytest.approx(loss, rel=0.005)
    batch, packed = collate(list(small), 0, unpack=False)
    assert torch.equal(unpack_codes(packed, batch), collate(list(small), 0)[1])
    small.verify(model=chats.model)
    assert chats.build()["release"] == wide.release


def test_float32_features_can_be_stored_as_bfloat16(tmp_path):
    chats = Chats(tmp_path).write("rows.jsonl", ROWS)
    exact = features(chats.cache(precision="float32"))
    assert torch.equal(
        features(chats.cache(precision="float32", feature_dtype="bfloat16")), exact.bfloat16()
    )
    assert chats.result["images_encoded"] == 0


@pytest.mark.parametrize("setting", [{"feature_dtype": "int8"}, {"cut": "tower"}])
def test_uniars_bits_have_no_other_type_or_cut(project, setting):
    with pytest.raises(SettingsError, match="has no meaning"):
        project.build(**setting)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "idefics3", "llava"])
def test_a_cpu_without_bfloat16_computes_in_float32(tiny, tmp_path, monkeypatch, model_type):
    chats = Chats(tmp_path, tiny(model_type)).write("rows.jsonl", ROWS)
    exact = features(chats.cache(precision="float32"))
    monkeypatch.setattr("mm_assets.encoders.running.devices._has_bfloat16", lambda device: False)

    found = features(chats.cache())

    assert found.dtype == torch.bfloat16
    assert torch.equal(found, exact.bfloat16())
