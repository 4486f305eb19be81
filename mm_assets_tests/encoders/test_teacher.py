import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from mm_assets.encoders.teacher.batching import Sample, score_samples
from mm_assets.encoders.verify import mismatches
from mm_assets.errors import ModelError, SettingsError
from mm_assets_tests.kit.checkpoints import edit_json, edit_tensors, write_idefics3, write_qwen3_vl
from mm_assets_tests.kit.conversations import converse, exchange, model_of
from mm_assets_tests.kit.towers import job_for

LONG = exchange((0, "Why?"), ("Because 1234. " * 12, 1, "So"))


def taught(student, teacher, **settings):
    return model_of(student, teacher_model=str(teacher), precision="float32", **settings)


def score(teacher, row):
    media = list(map(job_for, row.pictures, row.requests))
    sample = Sample(b"", [(row.rendered.input_ids, row.rendered.labels)], media, "a row")
    return dict(score_samples(teacher, [sample], max_patches=4096, threads=1))[b""]


@pytest.mark.parametrize(
    ("name", "write", "settings"),
    [("qwen3_vl", write_qwen3_vl, {}), ("idefics3", write_idefics3, {"image_splitting": True})],
)
def test_top_k_equals_a_live_forward_of_the_teacher(request, tmp_path, name, write, settings):
    folder = write(tmp_path, seed=1)
    model = taught(request.getfixturevalue(name), folder, teacher_top_k=5, **settings)
    row = converse(model.family, LONG)
    teacher = model.load_scorer("teacher", "cpu")
    heights = []
    teacher._model.lm_head.register_forward_hook(lambda _, __, out: heights.append(out.shape[0]))
    found = score(teacher, row)

    pixels = row.processed(AutoProcessor.from_pretrained(folder))
    with torch.no_grad():
        logits = AutoModelForImageTextToText.from_pretrained(folder)(**pixels).logits[0]
    live = logits[:-1][row.rendered.labels[1:] != -100].log_softmax(-1)
    tokens = model.contract("tokenizer").identity["vocab_size"]
    top, ids = live[:, :tokens].topk(5)
    assert [array.dtype for array in found.values()] == [np.int32, np.float16, np.float16]
    np.testing.assert_array_equal(found["teacher_ids"], ids)
    np.testing.assert_allclose(found["teacher_logprobs"], top, atol=4e-3)
    mass = np.exp(found["teacher_logprobs"].astype(float)).sum(1)
    np.testing.assert_allclose(mass + np.exp(found["teacher_other_logprob"]), 1, atol=2e-3)
    assert max(heights) < len(live) <= sum(heights)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
def test_a_teacher_on_cuda_agrees_with_one_on_the_cpu(request, name):
    folder = request.getfixturevalue(name)
    model = taught(folder, folder, teacher_top_k=5)
    row = converse(model.family, LONG)
    expected, found = (
        score(model.load_scorer("teacher", device), row) for device in ("cpu", "cuda:0")
    )
    # Near ties may swap.
    assert (found.pop("teacher_ids") == expected["teacher_ids"]).mean() > 0.99
    for output, values in found.items():
        np.testing.assert_allclose(values, expected[output], atol=8e-3)


@pytest.mark.parametrize("scale", [30.0, 1e6])
def test_the_other_bucket_stays_finite_for_a_teacher_that_is_sure(idefics3, copy_of, scale):
    sure = copy_of(idefics3)
    edit_tensors(sure, "lm_head.weight", lambda tensors: tensors["lm_head.weight"].mul_(scale))
    model = taught(idefics3, sure)
    found = score(model.load_scorer("teacher", "cpu"), converse(model.family))
    assert all(np.isfinite(array).all() for array in found.values())
    assert found["teacher_other_logprob"].max() < -20


def test_k_may_be_the_whole_vocabulary_and_no_more(idefics3):
    tokens = model_of(idefics3).contract("tokenizer").identity["vocab_size"]
    model = taught(idefics3, idefics3, teacher_top_k=tokens)
    other = score(model.load_scorer("teacher", "cpu"), converse(model.family))[
        "teacher_other_logprob"
    ]
    assert set(other.tolist()) == {-65504}
    with pytest.raises(SettingsError, match="teacher_top_k"):
        taught(idefics3, idefics3, teacher_top_k=tokens + 1).contract("teacher")


def test_the_contract_follows_language_weights_config_and_k_but_not_the_place(idefics3, copy_of):
    def fingerprint(teacher, **settings):
        return taught(idefics3, teacher, **settings).contract("teacher").fingerprint

    teacher = copy_of(idefics3)
    seen = [fingerprint(idefics3), fingerprint(idefics3, teacher_top_k=3)]
    edit_json(teacher / "config.json", lambda config: config.update(transformers_version="9"))
    assert fingerprint(teacher) == seen[0]
    edit_tensors(teacher, "lm_head.weight", lambda tensors: tensors["lm_head.weight"].add_(1))
    seen.append(fingerprint(teacher))
    edit_json(teacher / "config.json", lambda c: c["text_config"].update(rms_norm_eps=0.1))
    assert len({*seen, fingerprint(teacher)}) == 4
    assert model_of(idefics3).contract("teacher") is None


def test_teachers_that_cannot_read_the_students_rows_are_refused(
    idefics3, qwen3_vl, uniar, tmp_path
):
    with pytest.raises(ModelError, match="another vocab_fingerprint"):
        taught(idefics3, qwen3_vl, image_splitting=True).contract("teacher")
    with pytest.raises(ModelError, match="transformers cannot run UniAR's language model"):
        taught(uniar, uniar).contract("teacher")
    with pytest.raises(ModelError, match=r"of pads.*640x480 10 against 40.*image geometry\.$"):
        taught(idefics3, write_idefics3(tmp_path, scale_factor=4)).contract("teacher")


def test_qwen3_vl_teaches_uniar_once_their_pixel_bounds_agree(uniar, qwen3_vl):
    with pytest.raises(ModelError, match="set min_pixels and max_pixels"):
        taught(uniar, qwen3_vl).contract("teacher")
    model = taught(uniar, qwen3_vl, max_pixels=10_000)
    row = converse(model.family)
    found = score(model.load_scorer("teacher", "cpu"), row)
    assert found["teacher_ids"].shape == ((row.rendered.labels != -100).sum(), 32)


@pytest.mark.parametrize("misshapen", [False, True])
def test_a_teacher_never_runs_on_random_weights(idefics3, copy_of, misshapen):
    name, teacher = "model.text_model.norm.weight", copy_of(idefics3)
    edit_tensors(
        teacher, name, lambda t: t.update({name: t[name][:3]}) if misshapen else t.pop(name)
    )
    with pytest.raises(ModelError, match=f"missing or misshapen weights: {name}"):
        taught(idefics3, teacher).load_scorer("teacher", "cpu")


@pytest.mark.slow
def test_real_smolvlm_teaches_what_a_live_forward_gives():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = taught(name, name, image_splitting=False)
    row = converse(model.family)
    found = score(model.load_scorer("teacher", "cpu"), row)
    processor = AutoProcessor.from_pretrained(name)
    live = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        logits = live(**row.processed(processor, do_image_splitting=False)).logits[0]
    logprobs = logits[:-1][row.rendered.labels[1:] != -100].log_softmax(-1)
    np.testing.assert_allclose(found["teacher_logprobs"], logprobs.topk(32).values, atol=0.01)
    np.testing.assert_array_equal(found["teacher_ids"][:, 0], logprobs.argmax(-1))
    mass = np.exp(found["teacher_logprobs"].astype(float)).sum(1)
    np.testing.assert_allclose(mass + np.exp(found["teacher_other_logprob"]), 1, atol=2e-3)
    made = model.contract("tokenizer"), model.contract("encoder")
    assert mismatches(*made, tokenizer=processor, model=live) == []
