"""A clip gets the frames, ids and loss that transformers gives it, and is encoded once."""

import json
import shutil
import weakref
from threading import current_thread

import numpy as np
import pytest
import torch
from transformers import AutoProcessor, LlavaOnevisionModel

from mm_assets.conversation import Media
from mm_assets.encoders.cpu import blocks
from mm_assets.encoders.transformers import clip_encoder, clips
from mm_assets.errors import ModelError
from mm_assets.lineage.audit import audit
from mm_assets_tests.kit.chats import said, warnings_of
from mm_assets_tests.kit.clip_trial import ROWS, ClipTrial, frames_of, stock_row, with_clips
from mm_assets_tests.kit.clips import asked, frame, write_clip
from mm_assets_tests.kit.conversations import model_of

afresh = pytest.mark.usefixtures("unknown_checkpoints")
AT_2 = {"fps": 2}
NAMED = {
    "qwen2_5_vl": AT_2,
    "qwen3_vl": {},
    "qwen3_5": {},
    "smolvlm": {},
    "internvl": AT_2,
    "llava_onevision": AT_2,
    "gemma4": {},
}
"""With what transformers must be told where its default is every frame."""


def chosen(model, length, fps, **settings):
    media = Media("", kind="video", width=96, height=64, frames=length, fps=fps)
    sizing = model_of(model, **settings).family.clip_sizing(media, None, True)
    return list(sizing.clip.frames), sizing.unusual


def edit_video_processor(model, **changes):
    path = model / "processor_config.json"
    config = json.loads(path.read_text())
    config["video_processor"] |= changes
    path.write_text(json.dumps(config))


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "smolvlm", "llava_onevision"])
def test_ids_and_loss_are_those_of_the_frames(tiny, tmp_path, model_type):
    """Its frames go through the tower in pieces. The table of model types tries all the others."""
    trial = ClipTrial(tmp_path, tiny(model_type), max_vision_patch_tokens=32)

    trial.require_equal()
    assert len(trial.items) == len(ROWS)
    assert not audit(str(trial.chats.store)).faults


def test_the_projector_gets_the_gradients_of_the_frames(tiny, tmp_path):
    trial = ClipTrial(tmp_path, tiny("llava_onevision"), cut="tower", max_vision_patch_tokens=32)
    rows = range(len(ROWS))

    cached, pixels = (trial.gradients(f(rows)) for f in (trial.cached_loss, trial.pixel_loss))

    trained = [name for name in pixels if "projector" in name or "newline" in name]
    assert len(trained) == 5
    for name in trained:
        torch.testing.assert_close(cached[name], pixels[name], rtol=1e-3, atol=1e-5)


def test_int8_is_made_from_the_features_that_are_there(tiny, tmp_path):
    trial = ClipTrial(tmp_path, tiny("qwen2_5_vl"))
    trial.items = sorted(
        trial.chats.cache(**trial.settings, feature_dtype="int8"), key=lambda i: i["source"]["row"]
    )

    with torch.no_grad():
        cached, pixels = trial.cached_loss([2, 4]), trial.pixel_loss([2, 4])
    assert 0 < abs(cached - pixels) < 0.01 * pixels


@pytest.mark.parametrize("model_type", NAMED)
def test_the_frames_are_those_that_the_processor_chooses(tiny, tmp_path, model_type):
    model, row = tiny(model_type), asked("long.mp4")
    chats, processor = with_clips(tmp_path, model, [row]), AutoProcessor.from_pretrained(model)
    frames, unusual = chosen(model, 73, 10.0)

    by_itself = stock_row(processor, chats, row, **NAMED[model_type])
    given = stock_row(processor, chats, row, [frames])

    assert not unusual
    assert all(torch.equal(one, given[name]) for name, one in by_itself.items())


@pytest.mark.parametrize(
    ("model_type", "length", "fps", "settings", "frames", "unusual"),
    [
        ("qwen2_5_vl", 80, 10, {"video_fps": 0.5}, [0, 20, 40, 60], False),
        ("qwen2_5_vl", 120, 10, {"video_max_frames": 6}, [0, 20, 40, 60, 80, 100], False),
        ("qwen2_5_vl", 1, 10, {}, [0, 0], True),
        ("qwen3_vl", 1, 10, {}, [0, 0], True),
        ("qwen3_vl", 80, 10, {"video_max_frames": 1}, [0, 0], True),
        ("smolvlm", 41, 10, {"video_fps": 0.5}, [0, 40], False),
        ("smolvlm", 100, 10, {"video_max_frames": 12}, list(range(0, 100, 11)), False),
        ("gemma4", 5, 10, {}, [0, 1, 2, 3, 4], True),
        ("gemma4", 80, 10, {"video_fps": 0.5}, [0, 20, 40, 60], False),
        ("gemma4", 80, 10, {"video_max_frames": 2}, [0, 40], False),
        ("internvl", 3, 10, {}, [1], True),
        ("internvl", 80, 10, {"video_max_frames": 4}, [10, 30, 50, 70], True),
        ("llava_onevision", 6, 1, {}, [0, 1, 2, 3, 4, 5], True),
    ],
)
def test_settings_and_short_clips(tiny, model_type, length, fps, settings, frames, unusual):
    assert chosen(tiny(model_type), length, float(fps), **settings) == (frames, unusual)


def test_max_pixels_bounds_a_frame(tiny):
    media = Media("", kind="video", width=640, height=640, frames=8, fps=2.0)
    family = model_of(tiny("qwen2_5_vl"), max_pixels=112 * 112 + 99).family

    assert family.clip_sizing(media, None, True).sizes["final"] == (112, 112)


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_one_frame_is_kept(tiny, tmp_path, model_type):
    write_clip(tmp_path / "source/one.mp4", frames=1)
    chats = with_clips(tmp_path, tiny(model_type), [asked("one.mp4")])

    (item,) = chats.cache(precision="float32")

    assert frames_of(item) == [[0, 0]]
    assert len(item["visual_codes_packed"]) == sum(b - a for a, b in item["video_spans"][0]) > 0


def test_a_clip_that_would_overflow_gets_fewer_frames(tiny, tmp_path):
    """14 frames at first, of 4 positions each. The last row's text alone is too long."""
    rows = [asked("long.mp4", question) for question in ("Why?", "Why so?", "Why? " * 99)]
    chats = with_clips(tmp_path, tiny("llava_onevision"), rows)
    whole = chats.cache(precision="float32")
    limit = min(whole.lengths) - 9

    cache = chats.cache(precision="float32", max_sequence_length=int(limit))

    assert {len(frames_of(item)[0]) for item in whole} == {14}
    assert [frames_of(item) for item in cache] == [[[0, 9, 18, 27, 36, 45, 54, 63]]] * 2
    assert list(cache.rejects["reason"]) == ["context_overflow"]
    assert warnings_of(chats.result)["frames_differ"] == 2


@pytest.mark.parametrize(
    ("model_type", "typed"), [("qwen3_vl", "<|video_pad|>"), ("smolvlm", "<video>")]
)
def test_a_typed_video_token_stays_text(tiny, tmp_path, model_type, typed):
    def row(text):
        parts = [{"type": "video", "video": "short.mp4"}, {"type": "text", "text": "What?"}]
        return {"messages": [{"role": "user", "content": parts}, said("", text)["messages"][1]]}

    write_clip(tmp_path / "source/short.mp4")
    chats = with_clips(tmp_path, tiny(model_type), [row("Plain."), row(f"Type {typed} here.")])
    plain, other = sorted(chats.cache(precision="float32"), key=lambda i: i["source"]["row"])

    tokenizer = AutoProcessor.from_pretrained(chats.model).tokenizer
    reply = other["labels"][other["labels"] != -100]
    assert other["video_spans"] == plain["video_spans"]
    assert f"Type {typed} here." in tokenizer.decode(reply, skip_special_tokens=True)


def test_a_clip_is_encoded_again_only_if_what_the_tower_sees_changes(tiny, tmp_path, monkeypatch):
    model = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "model")
    passes, encode = [], clip_encoder.ClipEncoder.encode
    monkeypatch.setattr(
        clip_encoder.ClipEncoder, "encode", lambda *a: passes.append(a) or encode(*a)
    )

    def build(word, **settings):
        rows = [asked("long.mp4", f"{word} {number}?") for number in range(10)]
        chats = with_clips(tmp_path, model, rows).write("pictures.jsonl", ROWS[:2])
        passes.clear()
        items = list(chats.cache(precision="float32", **settings))
        # The proof's clip has 61 frames.
        encoded = sum(request.parameters["length"] == 73 for *_, request in passes)
        return encoded, chats.result, next(item for item in items if item["video_spans"])

    encoded, _, first = build("Why")
    assert (encoded, build("How")[0], build("How", video_fps=1)[0]) == (1, 0, 1)
    assert build("How", video_max_frames=100)[0] == 0

    edit_video_processor(model, image_mean=[0.1, 0.2, 0.3])
    encoded, result, changed = build("How", video_max_frames=100)
    assert (encoded, result["videos_encoded"], result["images_encoded"]) == (1, 1, 0)
    assert not torch.equal(first["visual_codes_packed"], changed["visual_codes_packed"])

    edit_video_processor(model, fps=1)
    assert len(frames_of(build("How")[2])[0]) == 6


def test_a_cache_without_clips_is_blind_to_video(tiny, tmp_path):
    model = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "model")
    chats = with_clips(tmp_path, model, ROWS[:2])
    release = chats.build()["release"]
    receipts = sorted(chats.store.glob("receipts/*/*"))

    edit_video_processor(model, patch_size=5)

    assert chats.build(video_max_frames=3)["release"] == release
    assert sorted(chats.store.glob("receipts/*/*")) == receipts


@pytest.mark.parametrize(
    ("model_type", "row", "reason", "detail"),
    [
        ("llava", 2, "model_takes_no_video", "this llava takes no video"),
        ("idefics3", 2, "model_takes_no_video", "it has no video processor"),
        ("minicpmv4_6", 4, "processor_refuses_clip", "only alone in a row"),
    ],
)
def test_what_a_model_cannot_take_is_rejected(tiny, tmp_path, model_type, row, reason, detail):
    cache = with_clips(tmp_path, tiny(model_type), [ROWS[0], ROWS[row]]).cache(
        max_reject_fraction=1
    )

    assert (len(cache), list(cache.rejects["reason"])) == (1, [reason])
    assert detail in cache.rejects["detail"][0]


@afresh
def test_a_processor_that_once_failed_to_load_is_not_remembered_to_take_no_video(tiny, monkeypatch):
    def lacking(*_, **__):
        raise ImportError("It needs torchvision.")

    with monkeypatch.context() as broken:
        broken.setattr(AutoProcessor, "from_pretrained", lacking)
        with pytest.raises(ModelError, match="needs torchvision"):
            chosen(tiny("qwen3_vl"), 4, 2.0)

    assert chosen(tiny("qwen3_vl"), 4, 2.0) == ([0, 1, 2, 3], False)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "smolvlm", "gemma4"])
def test_frames_that_are_resized_one_by_one_have_the_processors_pixels(tiny, model_type):
    family, random = model_of(tiny(model_type)).family, np.random.default_rng(0)
    encoder = family.load_encoder("cpu", clips=True)
    stock = AutoProcessor.from_pretrained(tiny(model_type)).video_processor
    for width, height, length in random.integers((20, 20, 2), (700, 400, 6), (5, 3)).tolist():
        media = Media("", kind="video", width=width, height=height, frames=length, fps=1.0)
        sizing = family.clip_sizing(media, None, True)
        frames = random.integers(256, size=(len(sizing.clip.frames), height, width, 3), dtype="u1")
        options = {"do_sample_frames": False, "return_tensors": "pt"}

        prepared = encoder.prepare(frames, sizing.request(media, "visual"))

        ours, theirs = stock([prepared], do_resize=False, **options), stock([frames], **options)
        assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
        assert (prepared.shape[3], prepared.shape[2]) == sizing.sizes["final"]


def test_qwen3_vls_tower_for_clips_is_not_loaded_by_a_decoding_thread(tiny, tmp_path, monkeypatch):
    threads, speed_up = [], blocks.speed_up
    monkeypatch.setattr(
        blocks, "speed_up", lambda *a: threads.append(current_thread().name) or speed_up(*a)
    )

    assert with_clips(tmp_path, tiny("qwen3_vl"), ROWS[2:3]).build()["videos_encoded"] == 1
    assert threads
    assert not any(name.startswith("decode") for name in threads)


def test_few_frames_are_held_at_full_size_or_pass_the_tower_together(tiny, monkeypatch):
    family = model_of(tiny("qwen3_vl"), precision="float32", max_vision_patch_tokens=64).family
    media = Media("", kind="video", width=640, height=360, frames=400, fps=10.0)
    request = family.clip_sizing(media, None, True).request(media, "visual")
    encoder, decoded, held, patches = family.load_encoder("cpu", clips=True), [], [], []

    def frames():
        for number in request.parameters["frames"]:
            held.append(sum(one() is not None for one in decoded))
            decoded.append(weakref.ref(pixels := frame(number, (640, 360))))
            yield pixels

    def run_tower(model, tensors, run=clip_encoder.run_tower):
        patches.append(len(tensors["pixel_values_videos"]))
        return run(model, tensors)

    monkeypatch.setattr(clip_encoder, "run_tower", run_tower)
    rows = encoder.encode([encoder.prepare(frames(), request)], [request])

    assert (len(held), len(rows["deepstack_1"])) == (80, request.positions)
    assert max(held) <= 1
    assert max(patches) <= 64 < request.positions * 4


@afresh
def test_frames_that_see_each_other_pass_the_tower_together(tiny, tmp_path, monkeypatch):
    pool = LlavaOnevisionModel.apply_pooling
    monkeypatch.setattr(LlavaOnevisionModel, "apply_pooling", lambda s, x: pool(s, x.cumsum(0)))

    ClipTrial(
        tmp_path, tiny("llava_onevision"), ROWS[2:4], max_vision_patch_tokens=1
    ).require_equal()


def _choosing(monkeypatch, change):
    choose = clips.ClipProcessing.choose

    def wrongly(self, media, most):
        clip, unusual = choose(self, media, most)
        return change(clip), unusual

    monkeypatch.setattr(clips.ClipProcessing, "choose", wrongly)


def _next_frames(clip):
    return clip._replace(frames=tuple(abs(number - 1) for number in clip.frames))


def _assumed_rate(clip):
    return clip._replace(fps=24.0)


@afresh
@pytest.mark.parametrize(
    ("model_type", "fault", "message"),
    [
        ("qwen2_5_vl", _next_frames, "other inputs than pixels"),
        ("qwen2_5_vl", _assumed_rate, "other inputs than pixels"),
        ("smolvlm", _assumed_rate, "around clips, so ids would differ"),
    ],
)
def test_the_proof_fails_on_wrong_frames_and_times(
    tiny, tmp_path, monkeypatch, model_type, fault, message
):
    _choosing(monkeypatch, fault)
    chats = with_clips(tmp_path, tiny(model_type), ROWS[:2])
    chats.build()
    assert audit(str(chats.store)).proof["conversations"] == 3

    segments = list(chats.store.glob("data/encoded_cache/*"))
    with pytest.raises(ModelError, match=message):
        with_clips(tmp_path, chats.model, ROWS).build()
    assert list(chats.store.glob("data/encoded_cache/*")) == segments
