"""Nothing trains without its pictures: the proof before a build, and the check at the call."""

import json
import shutil

import pytest
import torch
from transformers import Gemma3Model, LlavaModel, Qwen2VLModel, Qwen3VLModel
from typer.testing import CliRunner

from mm_assets import collate, model_inputs
from mm_assets.cli import app
from mm_assets.encoders.qwen.tower.forward import Qwen3VLEncoder
from mm_assets.errors import ModelError
from mm_assets.lineage.audit import audit
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.checkpoints import edit_json
from mm_assets_tests.kit.trial import ROWS, Trial

afresh = pytest.mark.usefixtures("unknown_checkpoints")


def refusal(folder, model, **settings):
    chats = Chats(folder, model).write("rows.jsonl", ROWS)
    with pytest.raises(ModelError) as refused:
        chats.build(**settings)
    assert not list(chats.store.glob("data/encoded_cache/*"))
    assert not list(chats.store.glob("scratch/checkpoints/*"))
    assert "\n" not in str(refused.value)
    return str(refused.value)


def swallow_features(monkeypatch, kind):
    """As transformers did before it had the argument."""
    forward = kind.forward

    def swallowing(self, *arguments, mm_encoder_outputs=None, **named):
        return forward(self, *arguments, **named)

    monkeypatch.setattr(kind, "forward", swallowing)


def test_the_release_records_the_proof_and_the_audit_shows_it(tiny, tmp_path):
    chats = Chats(tmp_path, tiny("qwen2_5_vl")).write("rows.jsonl", ROWS)
    chats.build(cut="tower")

    proof = audit(str(chats.store)).proof
    assert proof["passed"]
    assert (
        max(proof["error"], proof["gradient_error"]) < 1e-5 < 0.1 < proof["error_of_wrong_features"]
    )
    shown = CliRunner().invoke(app, ["audit", "--store", str(chats.store)])
    assert (shown.exit_code, "features equal pixels: passed" in shown.stdout) == (0, True)

    (receipt,) = chats.store.glob("receipts/proof/*.json")
    receipt.unlink()
    assert [fault.name for fault in audit(str(chats.store)).faults] == [
        str(receipt.relative_to(chats.store))
    ]
    assert chats.build(cut="tower")["images_encoded"] == 0
    assert audit(str(chats.store)).passed


def test_a_model_that_transformers_cannot_run_has_no_proof(project):
    project.build()
    assert audit(str(project.store)).proof["passed"] is None


@afresh
def test_the_proof_waits_for_the_first_accepted_picture(tiny, tmp_path, monkeypatch):
    swallow_features(monkeypatch, LlavaModel)
    lost = said("<image>What?", "Nothing.", images=["broken.png"])
    chats = Chats(tmp_path, tiny("llava")).write("text.jsonl", [*[ROWS[0]] * 3, lost])
    (chats.source / "broken.png").write_bytes(b"no picture")
    assert chats.build(max_reject_fraction=1)["rows"] == 3
    report = audit(str(chats.store))
    assert (report.passed, report.proof["reason"]) == (True, "the cache holds only text")

    with pytest.raises(ModelError, match="other inputs than pixels do"):
        chats.write("pictures.jsonl", ROWS).build(max_reject_fraction=1)


@afresh
def test_a_forward_that_swallows_features_is_refused_before_any_encode(tiny, tmp_path, monkeypatch):
    swallow_features(monkeypatch, LlavaModel)
    assert "other inputs than pixels do" in refusal(tmp_path, tiny("llava"))


@afresh
def test_a_tower_whose_features_depend_on_their_neighbours_is_refused(tiny, tmp_path, monkeypatch):
    features = Gemma3Model.get_image_features

    def centred(self, pixel_values, **named):
        return features(self, pixel_values - pixel_values.mean(), **named)

    monkeypatch.setattr(Gemma3Model, "get_image_features", centred)
    assert "other inputs than pixels do" in refusal(tmp_path, tiny("gemma3"))


@afresh
def test_a_model_that_pictures_never_reach_is_refused(tiny, tmp_path, monkeypatch):
    def no_place(self, input_ids, inputs_embeds, **_):
        return (torch.zeros_like(input_ids, dtype=torch.bool)[..., None],) * 2

    monkeypatch.setattr(Qwen2VLModel, "get_placeholder_mask", no_place)
    assert "the same from wrong features" in refusal(tmp_path, tiny("qwen2_vl"))


@afresh
def test_the_fast_qwen_tower_is_held_to_the_proof_too(tiny, tmp_path, monkeypatch):
    encode = Qwen3VLEncoder.encode

    def swapped(*arguments):
        rows = encode(*arguments)
        return rows | {"deepstack_0": rows["deepstack_1"]}

    monkeypatch.setattr(Qwen3VLEncoder, "encode", swapped)
    assert "other inputs than pixels do" in refusal(tmp_path, tiny("qwen3_vl"))


@pytest.mark.parametrize(
    ("model_type", "kind"), [("llava", LlavaModel), ("qwen3_vl", Qwen3VLModel)]
)
def test_model_inputs_refuses_a_forward_that_swallows_features(
    tiny, tmp_path, monkeypatch, model_type, kind
):
    trial = Trial(tmp_path, tiny(model_type), ROWS[:2])
    batch, codes = collate(trial.items, trial.cache.pad_token_id)
    model_inputs(trial.model, batch, codes)

    swallow_features(monkeypatch, kind)
    with pytest.raises(ModelError, match="would train without its pictures"):
        model_inputs(trial.model, batch, codes)


def test_a_batch_that_has_lost_something_or_is_for_another_model_is_refused(tiny, tmp_path):
    trial, other = (Trial(tmp_path / t, tiny(t), ROWS[:2]) for t in ("qwen2_vl", "qwen2_5_vl"))
    batch, codes = collate(trial.items, trial.cache.pad_token_id)
    tensors = {name: value for name, value in batch.items() if torch.is_tensor(value)}
    for model, given, some, cause in [
        (trial.model, tensors, codes, "keep all of a batch's keys"),
        (trial.model, batch, codes[:0], "codes for 0"),
        (other.model, batch, codes, "the cache has 'qwen2_vl'"),
    ]:
        with pytest.raises(ModelError, match=cause):
            model_inputs(model, given, some)


@pytest.mark.parametrize(
    ("model_type", "cause"), [("mllama", "cross-attention"), ("emu3", "discrete ids")]
)
def test_a_model_that_takes_pictures_otherwise_is_refused_by_name(
    tiny, tmp_path, model_type, cause
):
    assert cause in refusal(tmp_path, tiny(model_type))


def test_a_checkpoints_own_code_is_never_run(tiny, tmp_path):
    model = shutil.copytree(tiny("internvl"), tmp_path / "model")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    own = dict.fromkeys(["AutoConfig", "AutoModel", "AutoProcessor", "AutoTokenizer"], "own.Own")
    for name in ("config.json", "processor_config.json"):
        edit_json(model / name, lambda config: config.update(auto_map=own))
    assert Chats(tmp_path / "native", model).write("rows.jsonl", ROWS).build()["rows"] == 4

    config = {"model_type": "internvl_chat", "architectures": ["InternVLChatModel"]}
    (model / "config.json").write_text(json.dumps(config | {"auto_map": own}))
    message = refusal(tmp_path, model)
    assert "needs its own code" in message
    assert "transformers' own 'internvl', such as OpenGVLab/" in message
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_that_transformers_cannot_load_is_never_encoded_unproved(tiny, tmp_path):
    model = shutil.copytree(tiny("qwen3_vl"), tmp_path / "model")
    edit_json(model / "processor_config.json", lambda config: config.pop("video_processor"))
    assert "loading its processor fails" in refusal(tmp_path, model)
