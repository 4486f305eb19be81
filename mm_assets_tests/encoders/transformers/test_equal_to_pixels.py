"""A cache against the stock processor and the stock model, on tiny random checkpoints."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from benchmarks.model_types import verdicts
from mm_assets import collate, freeze_tower, model_inputs
from mm_assets.errors import ModelError, SettingsError
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.trial import Trial

PROJECTORS = {
    "qwen2_vl": ["visual.merger."],
    "qwen2_5_vl": ["visual.merger."],
    "qwen3_vl": ["visual.merger.", "visual.deepstack_merger_list."],
    "qwen3_vl_moe": ["visual.merger.", "visual.deepstack_merger_list."],
    "qwen3_5": ["visual.merger."],
    "smolvlm": ["connector."],
    "gemma3": ["multi_modal_projector."],
    "internvl": ["multi_modal_projector."],
    "llava": ["multi_modal_projector."],
    "llava_onevision": ["multi_modal_projector.", "image_newline"],
    "mistral3": ["multi_modal_projector."],
    "lfm2_vl": ["multi_modal_projector."],
}
QUICK_CUTS = ("qwen2_5_vl", "qwen3_vl", "llava_onevision")
ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("model_type", PROJECTORS)
def test_ids_and_loss_equal_those_from_pixels(tiny, tmp_path, model_type):
    Trial(tmp_path, tiny(model_type)).require_equal()


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(t, marks=() if t in QUICK_CUTS else pytest.mark.slow) for t in PROJECTORS],
)
def test_cut_at_the_tower_the_projector_gets_the_gradients_of_pixels(tiny, tmp_path, model_type):
    trial = Trial(tmp_path, tiny(model_type), cut="tower")
    trial.require_equal()
    freeze_tower(trial.model, cut="tower")

    expected = trial.gradients(trial.pixel_loss(range(4)))
    found = trial.gradients(trial.cached_loss(range(4)))

    projector = tuple(f"model.{name}" for name in PROJECTORS[model_type])
    language = ("model.language_model.", "model.text_model.", "lm_head.")
    weights = dict(trial.model.named_parameters())
    assert found.keys() == {name for name in weights if name.startswith(projector + language)}
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 1e-3 * gradient.norm() + 1e-7, name


def test_a_cache_cut_at_the_tower_follows_a_projector_that_is_being_trained(tiny, tmp_path):
    trial = Trial(tmp_path, tiny("llava"), cut="tower")
    before = trial.pixel_loss([2]).item()
    trial.model.model.multi_modal_projector.linear_1.weight.data.mul_(-1)

    assert trial.cached_loss([2]).item() == pytest.approx(trial.pixel_loss([2]).item(), rel=1e-5)
    assert trial.pixel_loss([2]).item() != pytest.approx(before, rel=1e-3)
    trial.cache.verify(model=trial.model)
    freeze_tower(trial.model.train())
    with pytest.warns(UserWarning, match="it is frozen"):
        trial.cached_loss([2])
    with pytest.raises(SettingsError, match="rows must be all"):
        collate(trial.items, 0, rows="observed")
    batch, codes = collate(trial.items, trial.cache.pad_token_id)
    with pytest.raises(ModelError, match="does not fit this model's projector"):
        model_inputs(trial.model, batch, codes[:-1])


@pytest.mark.parametrize(("model_type", "encoded"), [("llava_onevision", 3), ("llava_next", 2)])
def test_a_picture_is_encoded_again_only_if_other_pictures_change_it(
    tiny, tmp_path, model_type, encoded
):
    rows = [
        said("<image>One?", "Yes.", images=["0.png"]),
        said("<image><image>Two?", "Yes.", images=["0.png", "1.png"]),
        said("<image><image><image>Three?", "Yes.", images=["1.png", "0.png", "0.png"]),
    ]
    trial = Trial(tmp_path, tiny(model_type), rows)
    trial.require_equal()
    assert trial.chats.result["images_encoded"] == encoded


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("qwen2_vl", {"max_pixels": 6000}, {"max_pixels": 6000}),
        ("smolvlm", {"image_splitting": False}, {"do_image_splitting": False}),
    ],
)
def test_pixel_settings_are_the_processors_own(tiny, tmp_path, model_type, settings, options):
    trial = Trial(tmp_path, tiny(model_type), options=options, **settings)
    trial.require_equal()
    trial.cache.verify(model=tiny(model_type))
    unbounded = sorted(trial.chats.cache(precision="float32"), key=lambda i: i["source"]["row"])
    assert len(unbounded[1]["input_ids"]) > len(trial.items[1]["input_ids"])


def test_a_model_in_bfloat16_takes_the_features(tiny, tmp_path):
    for cut in ("projector", "tower"):
        trial = Trial(tmp_path / cut, tiny("gemma3"), precision="bfloat16", cut=cut)
        expected = trial.pixel_loss(range(4)).item()
        trial.model.to(torch.bfloat16)
        assert trial.cached_loss(range(4)).item() == pytest.approx(expected, rel=0.01)


@pytest.fixture(scope="module")
def listed():
    """The manual's verdict on each type."""
    manual = (ROOT / "docs/model-types.md").read_text()
    if f"Under transformers {transformers.__version__} " not in manual:
        pytest.skip("the manual's table is for another version of transformers")
    rows = (line[2:].split(" | ") for line in manual.splitlines() if line.endswith("` |"))
    found = {name: tuple(cells[:2]) for cells in rows for name in re.findall("`(.+?)`", cells[3])}
    assert found.keys() - {"model_type"} == set(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES))
def test_every_model_type_fares_as_the_manuals_table_says(listed, tmp_path, model_type):
    assert verdicts(model_type, tmp_path, verbose=True) == listed[model_type]
