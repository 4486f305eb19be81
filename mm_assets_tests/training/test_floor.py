"""`model_inputs` under transformers 5.19, which `make test-slow` installs apart."""

from pathlib import Path

import pytest

from mm_assets import libraries
from mm_assets.encoders.forward.floor import FROM_5_19, require_transformers
from mm_assets.errors import SettingsError
from mm_assets_tests.kit.clip_trial import ClipTrial
from mm_assets_tests.kit.floor import FLOOR, faults_under_the_floor, prepare
from mm_assets_tests.kit.servers import require
from mm_assets_tests.kit.trial import ROWS, Trial


@pytest.mark.slow
def test_cached_features_give_the_loss_of_pixels(tiny, tmp_path):
    require((FLOOR / "ready").exists(), "The folder of transformers 5.19")
    folders = [
        prepare(Trial(tmp_path / "qwen", tiny("qwen3_vl"), ROWS), packed=True),
        prepare(Trial(tmp_path / "tiles", tiny("smolvlm"), ROWS), packed=True),
        prepare(Trial(tmp_path / "tower", tiny("gemma3"), ROWS, cut="tower")),
        prepare(ClipTrial(tmp_path / "clips", tiny("qwen2_5_vl"))),
    ]
    assert faults_under_the_floor(folders) == [None] * 4


@pytest.mark.parametrize(
    ("model_type", "installed", "needed"),
    [("qwen3_vl", "5.18.0", "5.19"), ("aria", "5.26.0", "5.27")],
)
def test_a_version_that_a_type_was_not_tried_under_is_refused(
    model_type, installed, needed, monkeypatch
):
    monkeypatch.setattr(libraries, "version", lambda _: installed)
    monkeypatch.setattr(libraries, "has_library", libraries.has_library.__wrapped__)
    with pytest.raises(SettingsError, match=f"transformers {needed} or later, and {installed} is"):
        require_transformers(model_type, "It")


def test_the_manual_lists_the_types():
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    listed = page.partition("under transformers 5.19:")[2].partition("\n\n")[0]
    assert set(listed.split("`")[1::2]) == set(FROM_5_19)
