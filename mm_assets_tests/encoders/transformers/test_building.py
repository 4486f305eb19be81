"""All that a build offers, on a model that has no code of its own here."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from mm_assets.errors import ModelError, SettingsError
from mm_assets.lineage.audit import audit
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.planning.forecast import forecast
from mm_assets.pipeline.planning.plan import make_plan
from mm_assets.pipeline.progress import Progress
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.checkpoints import edit_json, edit_tensors
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.project import run_command
from mm_assets_tests.kit.released import source_of
from mm_assets_tests.kit.trial import ROWS, Trial

RELEASED_PROCESSOR_KEYS = (
    *("size", "patch_size", "temporal_patch_size", "merge_size"),
    *("image_mean", "image_std"),
)


def chats_for(folder, model):
    return Chats(folder, model).write("rows.jsonl", ROWS)


def with_own_copy(folder, model):
    """Of the checkpoint, to be edited. What is known of the shared one does not serve for it."""
    return chats_for(folder, shutil.copytree(model, folder / "model"))


def weight_name(model, part):
    return next(name for name in sorted(load_file(model / "model.safetensors")) if part in name)


def planned_bytes(chats, **settings):
    inputs = Inputs(chats.resolved(**settings).settings, fetch=False)
    return forecast(inputs, make_plan(inputs, None, Progress())).estimated_bytes


def test_only_new_pictures_and_a_new_tower_are_encoded(tiny, tmp_path):
    chats = with_own_copy(tmp_path, tiny("internvl"))
    assert chats.build()["images_encoded"] == 3
    chats.write("more.jsonl", [said("<image><image>?", "No.", images=["2.png", "0.png"])])
    assert chats.build()["images_encoded"] == 1

    for part, encoded in (("language_model", 0), ("multi_modal_projector", 4)):
        name = weight_name(chats.model, part)
        edit_tensors(chats.model, name, lambda tensors, name=name: tensors[name].add_(1))
        assert chats.build()["images_encoded"] == encoded


def test_a_model_saved_again_by_a_trainer_is_the_same_encoder(tiny, tmp_path):
    trial = Trial(tmp_path, tiny("qwen2_5_vl"))
    trial.model.config.update({"use_cache": False, "pad_token_id": 1, "trained_by": "someone"})
    trial.model.lm_head.weight.data.mul_(2)
    trial.model.save_pretrained(
        tmp_path / "tuned", max_shard_size="100kB", save_original_format=False
    )
    trial.processor.save_pretrained(tmp_path / "tuned")

    trial.cache.verify(tokenizer=trial.processor, model=trial.model)
    trial.cache.verify(tokenizer=tmp_path / "tuned", model=tmp_path / "tuned")
    trial.cache.verify(model=trial.model.to(torch.bfloat16))
    assert trial.chats.build(model=tmp_path / "tuned", **trial.settings)["images_encoded"] == 0


def test_verify_names_another_tower_processor_or_tokenizer(tiny, tmp_path):
    chats = chats_for(tmp_path, tiny("llava"))
    cache = chats.cache()
    other = tiny("llava", seed=1)
    layer = AutoModelForImageTextToText.from_pretrained(chats.model, vision_feature_layer=0)
    edited = shutil.copytree(chats.model, tmp_path / "edited")
    edit_json(
        edited / "processor_config.json",
        lambda config: config["image_processor"].update(image_mean=[0, 0, 0]),
    )
    for given, cause in [
        ({"model": other}, "weights are not"),
        ({"model": AutoModelForImageTextToText.from_pretrained(other)}, "weights are not"),
        ({"model": layer}, "vision_feature_layer"),
        ({"model": edited}, "image_mean"),
        ({"tokenizer": tiny("gemma3")}, "vocab_fingerprint"),
    ]:
        with pytest.raises(ModelError, match=cause):
            cache.verify(**given)


@pytest.mark.slow
def test_planning_and_tokenising_need_no_weights(tiny, tmp_path):
    chats = with_own_copy(tmp_path, tiny("smolvlm"))
    (chats.model / "model.safetensors").unlink()

    built = run_command("build", "--until", "tokenized_rows", "--json", *chats.options())

    assert json.loads(built.stdout)["rows"] == 4
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        chats.build()


def test_the_plan_shows_what_cutting_at_the_tower_costs(tiny, tmp_path):
    chats = chats_for(tmp_path, tiny("smolvlm"))
    config = json.loads((chats.model / "config.json").read_text())
    tower = config["vision_config"]["hidden_size"] * config["scale_factor"] ** 2
    more = 2 * (tower - config["text_config"]["hidden_size"])

    planned = planned_bytes(chats, cut="tower") - planned_bytes(chats)

    # Each picture is stored once, and one row shows them all.
    assert planned == more * chats.cache().manifest["visual_positions"].max() > 0


@pytest.mark.slow
def test_encoding_needs_none_of_the_language_model_however_large(tiny, tmp_path):
    chats = with_own_copy(tmp_path, tiny("llava"))
    expected = chats.cache()
    weights = load_file(chats.model / "model.safetensors")
    tower = {name: weight for name, weight in weights.items() if "language_model" not in name}
    (chats.model / "model.safetensors").unlink()
    save_file(tower, chats.model / "tower.safetensors")
    files = {name: f"{'tower' if name in tower else 'absent'}.safetensors" for name in weights}
    (chats.model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    terabytes = {"intermediate_size": 10**7, "vocab_size": 10**7, "num_hidden_layers": 1000}
    edit_json(chats.model / "config.json", lambda config: config["text_config"].update(terabytes))
    chats.store = tmp_path / "other"

    for ours, theirs in zip(chats.cache(), expected, strict=True):
        assert torch.equal(ours["visual_codes_packed"], theirs["visual_codes_packed"])


def test_a_qwen3_vl_laid_out_as_released_gets_our_tower_and_needs_no_other_weights(
    tiny, tmp_path, monkeypatch
):
    chats = chats_for(tmp_path, tiny("qwen3_vl"))
    expected = chats.cache(precision="float32")
    model = chats.model = shutil.copytree(chats.model, tmp_path / "model")
    saved = json.loads((model / "processor_config.json").read_text())
    images = {name: saved["image_processor"][name] for name in RELEASED_PROCESSOR_KEYS}
    images |= {"processor_class": "Qwen3VLProcessor"}
    weights = load_file(model / "model.safetensors")
    tower = {name: weight for name, weight in weights.items() if ".visual." in name}
    files = {name: f"{'tower' if name in tower else 'absent'}.safetensors" for name in weights}
    for name in ("processor_config.json", "chat_template.jinja", "model.safetensors"):
        (model / name).unlink()
    save_file(tower, model / "tower.safetensors")
    for name, value in {
        "preprocessor_config": images | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config": images | {"video_processor_type": "Qwen3VLVideoProcessor"},
        "chat_template": {"chat_template": source_of("qwen3_vl")},
        "model.safetensors.index": {"weight_map": files},
    }.items():
        (model / f"{name}.json").write_text(json.dumps(value))
    edit_json(model / "config.json", lambda c: c["vision_config"].update(model_type="qwen3_vl"))
    chats.store = tmp_path / "other"
    chats.write("shown.jsonl", [said("Draw.", "Here: <image>", images=["2.png"])])
    monkeypatch.delattr("mm_assets.encoders.transformers.encoder.AnyEncoder")

    cache = chats.cache(precision="float32")

    assert cache.rejects["shard"].tolist() == ["shown.jsonl"]
    for ours, theirs in zip(cache, expected, strict=True):
        assert torch.equal(ours["visual_codes_packed"], theirs["visual_codes_packed"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors, name: tensors.pop(name), "missing or misshapen"),
        (lambda tensors, name: tensors.update({name: tensors[name][1:]}), "missing or misshapen"),
        (lambda tensors, name: tensors.update({name: tensors[name].char()}), "stored as I8"),
        (lambda tensors, name: tensors[name].fill_(torch.nan), "not finite"),
    ],
)
def test_a_damaged_tower_is_refused(tiny, tmp_path, change, cause):
    chats = with_own_copy(tmp_path, tiny("llava"))
    name = weight_name(chats.model, "multi_modal_projector")
    edit_tensors(chats.model, name, lambda tensors: change(tensors, name))
    with pytest.raises(ModelError, match=cause):
        chats.build()


@pytest.mark.parametrize(
    "setting",
    [
        {"max_pixels": 9000},
        {"profile": "legacy_cap_qwen"},
        {"image_splitting": True},
        {"chat_template": "chatml"},
    ],
)
def test_a_setting_that_the_model_cannot_follow_is_refused(tiny, tmp_path, setting):
    with pytest.raises(SettingsError, match=next(iter(setting))):
        chats_for(tmp_path, tiny("gemma3")).build(**setting)


def test_a_picture_that_the_processor_refuses_is_a_reject(tiny, tmp_path):
    chats = chats_for(tmp_path, tiny("qwen2_vl"))
    (chats.source / "0.png").write_bytes(png(0, (900, 2)))
    rejects = chats.cache(max_aspect_ratio=1000).rejects
    assert rejects[["row", "reason"]].values.tolist() == [[2, "processor_refuses_picture"]]


@pytest.mark.parametrize("settings", [{}, {"cut": "tower", "feature_dtype": "int8"}])
def test_the_deep_audit_makes_features_again(tiny, tmp_path, monkeypatch, settings):
    chats = chats_for(tmp_path, tiny("llava_onevision"))
    chats.build(**settings)
    report = audit(str(chats.store), deep=True)
    assert (report.faults, report.samples_remade, report.model) == ((), 4, "unchanged")

    blank = "mm_assets.encoders.transformers.encoder.apply_steps"
    monkeypatch.setattr(blank, lambda image, _: image.point(lambda _: 0))
    assert "from the encoder's features" in audit(str(chats.store), deep=True).faults[0].fault


@pytest.mark.parametrize("model_type", ["mistral3", "gemma4"])
def test_a_teacher_gives_the_stock_models_distribution(tiny, tmp_path, model_type):
    teacher = shutil.copytree(tiny(model_type, seed=1), tmp_path / "teacher")
    if model_type == "gemma4":
        capped = {"final_logit_softcapping": 2.0}
        edit_json(teacher / "config.json", lambda config: config["text_config"].update(capped))
    trial = Trial(tmp_path, tiny(model_type), teacher_model=teacher, teacher_top_k=4)
    model = AutoModelForImageTextToText.from_pretrained(teacher)

    for item, inputs in zip(trial.items, trial.stock, strict=True):
        logits = model(**inputs).logits[0, :-1][item["labels"][1:] != -100]
        expected = logits.log_softmax(-1)[:, : len(trial.processor.tokenizer)].topk(4).values
        assert torch.allclose(item["extras"]["teacher_logprobs"].float(), expected, atol=5e-3)


def test_a_teacher_that_lays_pictures_out_otherwise_is_refused(tiny, tmp_path):
    teacher = shutil.copytree(tiny("qwen2_vl"), tmp_path / "teacher")
    size = {"shortest_edge": 200_000, "longest_edge": 300_000}
    edit_json(teacher / "processor_config.json", lambda c: c["image_processor"].update(size=size))
    with pytest.raises(ModelError, match=r"another number of pads.*set min_pixels and max_pixels"):
        chats_for(tmp_path, tiny("qwen2_vl")).build(teacher_model=teacher)


@pytest.mark.slow
def test_the_commands_work_and_worker_processes_give_the_same_features(tiny, tmp_path):
    chats = chats_for(tmp_path, tiny("mistral3"))
    alone = chats.build(store=tmp_path / "alone", precision="float32")
    assert chats.build_by_command(cpu_workers=2, precision="float32")["release"] == alone["release"]

    store, sample = ("--store", chats.store), chats.cache(precision="float32")[1]["sample_id"]
    assert "[IMG_END]" in run_command("show", sample, *store).stdout
    assert "decoded 300x210" in run_command("trace", sample, *store).stdout
    run_command("report", *store, cwd=tmp_path)
    assert "data:image/" in (tmp_path / "report.html").read_text()
    command = [sys.executable, "-X", "importtime", "-m", "mm_assets", "audit", *map(str, store)]
    assert (
        "| torch\n"
        not in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    )


@pytest.mark.parametrize(("model_type", "rejected"), [("mistral3", 1), ("qwen2_vl", 0)])
def test_a_picture_of_one_position_is_rejected_where_the_tower_fails_on_it(
    tiny, tmp_path, model_type, rejected
):
    rows = [said("<image>What?", "A dot.", images=[name]) for name in ("dot.png", "0.png")]
    chats = Chats(tmp_path, tiny(model_type)).write("rows.jsonl", rows)
    Image.new("RGB", (4, 4)).save(chats.source / "dot.png")
    assert chats.cache().rejects["reason"].tolist() == ["processor_refuses_picture"] * rejected


def test_switching_off_tiles_is_refused_where_the_processor_would_ignore_it(tiny, tmp_path):
    chats = Chats(tmp_path, tiny("internvl")).write("rows.jsonl", [said("Hi.", "Hello.")])
    with pytest.raises(SettingsError, match="image_splitting = False has no meaning"):
        chats.build(image_splitting=False)
