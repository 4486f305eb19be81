"""Text, pictures and clips, from the cache to a step. Stock transformers gets the frames."""

import copy
import shutil
from functools import cache

import pytest
import torch
from transformers import AutoProcessor, Trainer
from trl import DPOTrainer, SFTTrainer

from mm_assets import (
    collate,
    collate_packed,
    freeze_tower,
    match_processor,
    model_inputs,
    open_cache,
)
from mm_assets.errors import ModelError
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.checkpoints import edit_json
from mm_assets_tests.kit.clip_trial import (
    CLIPS,
    ROWS,
    ClipTrial,
    stock_inputs,
    stock_row,
    with_clips,
)
from mm_assets_tests.kit.clips import asked, decode_all
from mm_assets_tests.kit.trainers import assert_same_moves, from_cache, load, trained

REPLY = "It counts."
EVERY_ROW = range(len(ROWS))
ONE_STEP = {"max_steps": 1, "learning_rate": 1.0, "per_device_train_batch_size": len(ROWS)}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def trial_of(tiny, tmp_path_factory):
    @cache
    def make(model_type, cut="projector", **settings):
        return ClipTrial(tmp_path_factory.mktemp("clips"), tiny(model_type), cut=cut, **settings)

    return make


def stock_step(model, loss, cut="projector"):
    """How far plain SGD at a rate of 1 moves the weights that a cache leaves to be trained."""
    model.zero_grad()
    loss.backward()
    projects = ("merger", "connector", "multi_modal_projector", "embed_vision", "image_newline")
    return {
        name: -weight.grad
        for name, weight in model.named_parameters()
        if weight.grad is not None
        and (cut == "tower" if any(p in name for p in projects) else ".vis" not in name)
    }


def moves_of(trainer):
    names = dict(trainer.model.named_parameters())
    return {name: move for name, move in trained(trainer).items() if name in names}


@pytest.mark.parametrize(
    ("kind", "model_type", "cut", "packing"),
    [
        (SFTTrainer, "qwen2_5_vl", "projector", True),
        (Trainer, "smolvlm", "projector", False),
        *(slow(SFTTrainer, one, "projector", True) for one in ("qwen3_vl", "gemma4", "internvl")),
        *(slow(Trainer, one, "tower", False) for one in ("qwen3_5", "smolvlm", "llava_onevision")),
    ],
)
def test_a_step_is_the_one_that_frames_give(trial_of, kind, model_type, cut, packing):
    trial = trial_of(model_type, cut)
    options = {"packing": True, "max_length": 10**5} if packing else {}
    found = moves_of(from_cache(kind, trial.chats, **ONE_STEP, **options))
    assert_same_moves(found, stock_step(trial.model, trial.pixel_loss(EVERY_ROW), cut))


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "smolvlm", slow("qwen3_vl"), slow("gemma4")])
def test_packed_logits_are_those_that_each_rows_frames_give(trial_of, model_type):
    trial = trial_of(model_type)
    model = load(trial.chats.model)
    with torch.no_grad():
        alone = [trial.model(**inputs).logits[0] for inputs in trial.stock]
        for some in ([0, 2], [4], [4, 1, 3, 0, 2]):
            batch = collate_packed([trial.cache.by_id(trial.items[n]["sample_id"]) for n in some])
            found = model(**model_inputs(model, *batch)).logits[0]
            expected = torch.cat([alone[number] for number in some])
            torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def taught_logprobs(model, inputs, labels):
    return model(**inputs).logits[0, :-1][labels[1:] != -100].log_softmax(-1)


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", slow("qwen3_vl"), slow("smolvlm")])
def test_a_teachers_top_k_is_of_its_own_view_of_the_frames(tiny, trial_of, model_type):
    teacher = tiny(model_type, seed=1)
    trial, model = trial_of(model_type, teacher_model=teacher, teacher_top_k=4), load(teacher)
    for item, inputs in zip(trial.items, trial.stock, strict=True):
        with torch.no_grad():
            live = taught_logprobs(model, inputs, item["labels"])
        top = live.gather(1, item["extras"]["teacher_ids"].long())
        torch.testing.assert_close(
            item["extras"]["teacher_logprobs"].float(), top, atol=5e-3, rtol=0
        )
    assert trained(from_cache(Trainer, trial.chats, {"distill": 1.0}, **ONE_STEP))


def test_a_teacher_with_another_video_processor_is_refused_before_encoding(tiny, tmp_path):
    teacher = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "teacher")
    chats = with_clips(tmp_path, tiny("qwen2_5_vl"), [asked("short.mp4")])
    config = teacher / "processor_config.json"
    original = config.read_bytes()
    edit_json(config, lambda c: c["video_processor"].update(image_mean=[0.1] * 3))

    with pytest.raises(ModelError, match=r"teacher_model: .* video processor has another config"):
        chats.build(teacher_model=teacher, video_fps=1)
    config.write_bytes(original)

    assert chats.build(teacher_model=teacher, video_fps=1)["videos_encoded"] == 1


@pytest.mark.parametrize(("model_type", "packed"), [("qwen2_5_vl", True), slow("smolvlm", False)])
def test_dpo_with_stored_reference_scores(tiny, tmp_path, model_type, packed):
    prompts = [
        ("<video>What happens?", {"videos": ["short.mp4"]}),
        ("Is <video> like <image>?", {"videos": ["long.mp4"], "images": ["1.png"]}),
    ]
    replies, folder = {"chosen": "It counts.", "rejected": "Nothing at all."}, tiny(model_type)
    chats = with_clips(
        tmp_path, folder, [{"prompt": q, **replies, **media} for q, media in prompts]
    )
    built = chats.cache(precision="float32", reference_model=folder)
    model, processor, margins = load(folder), AutoProcessor.from_pretrained(folder), []
    for item in built:
        (question, media), sides = prompts[item["source"]["row"]], []
        chosen = [clip["frames"] for clip in item["preprocessing"]["videos"]]
        for reply, labels in zip(
            replies.values(), (item["labels"], item["rejected_labels"]), strict=True
        ):
            inputs = stock_row(processor, chats, said(question, reply, **media), chosen)
            wanted = labels[labels != -100][:, None]
            sides.append(taught_logprobs(model, inputs, labels).gather(1, wanted)[:, 0])
        stored = item["extras"]["reference_logprobs"]
        torch.testing.assert_close(stored, torch.cat(sides), atol=1e-4, rtol=1e-4)
        margins.append(sides[0].sum() - sides[1].sum())
    margin = torch.stack(margins)
    loss = -torch.nn.functional.logsigmoid(0.1 * (margin - margin.detach())).mean()
    own = {"packed": True, "tokens_per_batch": 10**5} if packed else {}
    found = moves_of(from_cache(DPOTrainer, chats, own, **ONE_STEP, beta=0.1))
    assert_same_moves(found, stock_step(model, loss))


def assert_same_inputs(folder, trial):
    """The processor gets all of a clip's frames, and no option but its rate and length."""
    processor = AutoProcessor.from_pretrained(folder)
    (number,) = [n for n, row in enumerate(trial.rows) if row["messages"][1]["content"] == REPLY]
    item, (name,) = trial.items[number], trial.rows[number]["videos"]
    frames, fps = decode_all(trial.chats.source / name), CLIPS[name]["fps"]
    chat = copy.deepcopy(item["messages"])
    chat[0]["content"][0] = {"type": "video", "video": frames}
    facts = {"total_num_frames": len(frames), "fps": fps, "duration": len(frames) / fps}
    inputs = stock_inputs(processor, chat, {"video_metadata": [facts]})
    assert inputs["input_ids"][0].tolist() == item["input_ids"].tolist()
    with torch.no_grad():
        loss = trial.model(**inputs, labels=item["labels"][None]).loss
        torch.testing.assert_close(loss, trial.cached_loss([number]), rtol=2e-5, atol=0)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("smolvlm", {"video_fps": 3, "video_max_frames": 8}),
        ("internvl", {"video_max_frames": 4}),
        slow("internvl", {"video_max_frames": 40}),
        slow("qwen2_5_vl", {"max_pixels": 6000, "video_max_frames": None}),
        slow("qwen3_vl", {"max_pixels": 6000, "video_fps": 1.5}),
        slow("qwen3_5", {"video_max_frames": 4}),
        slow("llava_onevision", {"video_fps": 3, "video_max_frames": 8}),
        slow("gemma4", {"video_fps": 3, "video_max_frames": 8}),
    ],
)
def test_the_saved_processor_samples_as_the_cache_did(tiny, tmp_path, model_type, settings):
    trial = ClipTrial(tmp_path, tiny(model_type), [asked("long.mp4", answer=REPLY)], **settings)
    from_cache(Trainer, trial.chats).save_model()
    assert_same_inputs(tmp_path / "run", trial)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "warning"),
    [
        ("internvl", {}, "takes 6 frames, which gives the clips of 1 sample other frames"),
        ("smolvlm", {"system_prompt": "Be brief."}, "Give such a chat that system turn yourself"),
    ],
)
def test_what_no_processor_can_hold_is_said(trial_of, caplog, model_type, settings, warning):
    trial = trial_of(model_type, **settings)
    match_processor(AutoProcessor.from_pretrained(trial.chats.model), trial.cache)
    assert warning in caplog.text


def test_a_cap_of_one_frame_leaves_a_processor_that_takes_clips(tiny, tmp_path):
    chats = with_clips(tmp_path, tiny("qwen2_5_vl"), [asked("long.mp4")])
    built = chats.cache(precision="float32", video_max_frames=1)
    processor = match_processor(AutoProcessor.from_pretrained(chats.model), built)

    inputs = stock_row(processor, chats, asked("long.mp4"))

    assert inputs["input_ids"][0].tolist() == built[0]["input_ids"].tolist()


def test_a_processor_that_was_set_for_another_cache_is_set_back(trial_of, tmp_path):
    trial = trial_of("smolvlm")
    processor = AutoProcessor.from_pretrained(trial.chats.model)
    vars(processor.video_processor).update(fps=9, num_frames=2, image_mean=[0.1] * 3)
    match_processor(processor, trial.cache).save_pretrained(tmp_path)
    assert_same_inputs(tmp_path, trial)


def test_what_only_clips_depend_on_is_verified_only_for_a_cache_with_clips(
    trial_of, built_rows, tmp_path
):
    trial = trial_of("qwen2_5_vl")
    trial.cache.verify(tokenizer=trial.chats.model, model=trial.chats.model)
    other = shutil.copytree(trial.chats.model, tmp_path / "model")
    edit_json(
        other / "processor_config.json",
        lambda one: one["video_processor"].update(image_mean=[0, 0, 0]),
    )
    live = load(trial.chats.model)
    live.config.video_token_id -= 1
    for model, cause in [(other, "video processor.image_mean"), (live, "video_token_id")]:
        with pytest.raises(ModelError, match=cause):
            trial.cache.verify(model=model)
        open_cache(built_rows("qwen2_5_vl").store).verify(model=model)


def test_a_model_is_never_left_to_train_without_its_clips(trial_of):
    trial = trial_of("qwen2_5_vl")
    model, (batch, codes) = load(trial.chats.model), collate(trial.items[2:3], 0)
    with pytest.raises(ModelError, match="neither features nor pixels"):
        model(**batch)
    with pytest.raises(ModelError, match="has clips, and has lost its tower_inputs"):
        model_inputs(model, {n: v for n, v in batch.items() if n != "tower_inputs"}, codes)
    freeze_tower(model)
    with pytest.raises(ModelError, match="neither features nor pixels"):
        model(input_ids=batch["input_ids"])

    def drop_clips(_, arguments, named):
        return arguments, named | {
            "mm_encoder_outputs": {"image": named["mm_encoder_outputs"]["image"]}
        }

    model = load(trial.chats.model)
    model.model.register_forward_pre_hook(drop_clips, with_kwargs=True)
    model_inputs(model, *collate(trial.items[1:2], 0))
    with pytest.raises(ModelError, match="without its clips"):
        model_inputs(model, *collate(trial.items[3:4], 0))
