"""Nothing that could change a row's meaning is passed over, and mere metadata rejects no row."""

import random
from itertools import count

import pytest

from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.validation import reasons, spoken

PLAIN = [("user", "q"), ("assistant", "a")]
ASKED = {"question": "q", "answer": "a"}


def with_keys(number, **keys):
    row = said("q", "a", "r", "b")
    row["messages"][number] |= keys
    return row


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("row", "key"),
    [
        (with_keys(1, step_loss_mask=0), "step_loss_mask"),
        (with_keys(1, masked=True), "masked"),
        (with_keys(1, weight=0.5), "weight"),
        (with_keys(1, refusal="No."), "refusal"),
        (with_keys(0, type="image"), "type"),
        (with_keys(0, value="other"), "value"),
        (said([{"type": "text", "text": "q", "image": "1.png"}], [{"text": "a"}]), "image"),
        (said([{"type": "image", "image": "1.png", "text": "q"}], [{"text": "a"}]), "text"),
        (said([{"image_url": {"url": "1.png", "crop": [0, 0]}}], [{"text": "a"}]), "crop"),
        (said("q", "a", images=[{"path": "1.png", "rotate": 90}]), "rotate"),
        ({"texts": [{"user": "q", "assistant": "a", "system": "s"}]}, "system"),
        (said("q", "a", choices=["x", "y"]), "choices"),
        (said("q", "a", A="x", B="y"), "A"),
        (ASKED | {"option_1": "x", "option_2": "y"}, "option_1"),
        (said("q", "a", hint="Look up."), "hint"),
        (ASKED | {"context": "A passage."}, "context"),
        (ASKED | {"instruction": "One word."}, "instruction"),
        (said("q", "a", history=[["x", "y"]]), "history"),
        (ASKED | {"gtBoxes": [[1, 2, 3, 4]]}, "gtBoxes"),
        (ASKED | {"bbox": "(1, 2), (3, 4)"}, "bbox"),
        (ASKED | {"annotations": [{"bbox": [1, 2, 3, 4]}]}, "annotations"),
        (ASKED | {"a": "10", "b": "20"}, "a"),
        (ASKED | {"ans0": "cat"}, "ans0"),
        (ASKED | {"candidate_answers": ["cat", "dog"]}, "candidate_answers"),
        (said("Red or blue?", "1", choices=["red", "blue"]), "choices"),
        (ASKED | {"systemPrompt": "Be brief."}, "systemPrompt"),
        (ASKED | {"chat_history": [["x", "y"]]}, "chat_history"),
        (said("q", "a", chat_template_kwargs={"enable_thinking": False}), "chat_template_kwargs"),
        (ASKED | {"is_correct": 0}, "is_correct"),
        ({"image": "1.png", "text": "Is it red?", "answer": "red"}, "answer"),
        ({"image": "1.png", "text": "Is it red?", "question_id": 1}, "question_id"),
        ({"image": "1.png", "caption": "c", "conversation": [{"content": "q"}]}, "conversation"),
        (said("q", "a", "r", answer="b"), "answer"),
        (ASKED | {"image": "1.png", "source_image": "2.png"}, "source_image"),
        (ASKED | {"image": "1.png", "image2_url": "https://example.invalid/2"}, "image2_url"),
        (said("q", "a", loss_mask=[0, 1]), "loss_mask"),
        (said("q", "a", weight=0), "weight"),
        (ASKED | {"is_correct": False}, "is_correct"),
        (ASKED | {"rejected_answer": "b"}, "rejected_answer"),
        (said("q", "a", image="1.png", rejected_images=["2.png"]), "rejected_images"),
        ({"image": "1.png", "caption": "a", "question": "q"}, "question"),
        (said("q", "a", photo="1.png"), "photo"),
        (ASKED | {"image_id": 42}, "image_id"),
        (ASKED | {"meta": {"scan": ["1.png"]}}, "meta"),
        (ASKED | {"image": "1.png", "image_2": "2.png"}, "image_2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_rejects_the_row_by_name_until_it_is_ignored(read, name, row, key):
    (found,) = read(row, name=name)
    assert found.reason == "unread_field"
    assert f"{key!r}" in found.detail
    assert "ignore_fields" in found.detail
    assert reasons(read(row, name=name, ignore_fields=[key, "B", "option_*"])) == [None]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    "fields",
    [
        {"url": "https://example.invalid/a.jpg", "image_url": "https://example.invalid/1"},
        {"image_id": 42, "id": "0042.jpg", "file_name": "old.jpg", "image_wh": [[1, 8]]},
        {"video_id": "abc", "source": "clip.mp4", "meta": {"original": "old/9.jpg"}},
        {"question_id": 1, "question_type": "what", "answer_type": "other", "img_type": ["Table"]},
        {"num_images": 1, "has_video": False, "points": 5, "weight": 72.5, "loss_mask": [1, 1]},
        {"objects": ["dog", "cat"], "face_bboxes": [[0.1, 0.2, 0.3, 0.4]], "chosen_score": 8},
        {"choices": [], "hint": "", "bbox": None, "audio_path": None, "rejected": False},
        {"prompt": "<image>\nIs it  RED, or blue?", "choices": ["red", "blue"], "bbox": [3, 4]},
        {"r": 1, "g": 2, "b": 3, "a": 255, "answer": 0, "annotations": [{"by": 1, "score": 5}]},
        {"audio": False, "answer_list": ["crimson"]},
        {"note": "It was first saved as out.png"},
        {"instruction": "Is it red, or blue?", "output": "red"},
    ],
    ids=",".join,
)
def test_provenance_and_what_the_turns_repeat_reject_no_row(read, name, fields):
    row = said("Is it red, or blue?", "Red, at (3, 4).", image="1.png", **fields)
    assert reasons(read(row, name=name)) == [None]


def test_harmless_keys_and_keys_without_a_value_pass(read):
    part = {"type": "image_url", "image_url": {"url": "1.png", "detail": "low"}, "crop": None}
    row = said([part, {"id": 3, "text": "q"}], "a")
    row["messages"][1] |= {"id": "m", "refusal": None, "extra": {"x": None}, "loss_scale": 1.0}
    assert spoken(read(row)) == [[("user", 0, "q"), PLAIN[1]]]


def test_an_ignored_switch_still_switches_off(read):
    (found,) = read(with_keys(1, loss_scale=0), ignore_fields=["loss_scale"])
    assert [message.taught for message in found.conversation.messages] == [False] * 3 + [True]


def test_a_size_on_a_picture_names_the_setting(read):
    (found,) = read(said([{"type": "image", "image": "1.png", "resized_width": 64}], "a"))
    assert "'resized_width'" in found.detail
    assert "ignore_fields, so that the model's processor sizes" in found.detail


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (ASKED | {"image_url": "https://example.invalid/41"}, "web_address"),
        (ASKED | {"image": None, "image_url": "https://example.invalid/41"}, "web_address"),
        (ASKED | {"link": "https://example.invalid/a.jpg?w=8"}, "web_address"),
        (ASKED | {"link": "https://example.invalid/a.html"}, None),
        (ASKED | {"video_file": "clips/1"}, "unsupported_media"),
        (ASKED | {"image": "1.png", "audio_url": "https://example.invalid/1"}, "unsupported_media"),
        (ASKED | {"recording": "a.wav"}, "unsupported_media"),
        (said("<audio>a.wav</audio>What is said?", "a"), "unsupported_media"),
        (with_keys(0, audios=["a.wav"]), "unsupported_media"),
        (said("What does <video> do?", "<audio>a.wav</audio> is HTML."), None),
        (said("q", "a", kto_tag=0), "nothing_to_learn"),
        (said("q", "a", kto_tag="True"), None),
    ],
    ids=count(),
)
def test_addresses_media_and_tags_have_their_own_reasons(read, row, reason):
    assert reasons(read(row)) == [reason]


@pytest.mark.parametrize(
    ("fields", "unread"),
    [
        ({"image": "1.png", "other": "2.png"}, True),
        ({"image": "1.png", "other": "right/2.png"}, True),
        ({"image": png(1), "other": png(2)}, True),
        ({"image": png(1), "mask": "2.png"}, True),
        ({"image": png(1), "second_image": "2.png"}, True),
        ({"image": None, "other": png(2)}, True),
        ({"image": None, "other": {"bytes": png(2), "path": "2.png"}}, True),
        ({"image": png(1), "other": png(1)}, False),
        ({"image": png(1), "other": "origin/photo.jpg"}, False),
        ({"image": png(1), "other": bytes(100)}, False),
        ({"image": "./1.png", "other": "1.png"}, False),
        ({"image": "gone/1.png", "decoded_image": {"bytes": png(1), "path": "1.png"}}, False),
    ],
    ids=count(),
)
def test_an_unread_picture_rejects_unless_it_repeats_one_in_use(read, fields, unread):
    expected = "unread_field" if unread else None
    assert reasons(read(said("q", "a", **fields), name="a.parquet")) == [expected]


def test_no_word_of_a_message_is_lost_without_a_reject(read):
    draw = random.Random(0)
    keys = ["content", "value", "text", "reasoning", "thinking", "note", "name", "system"]
    rows = []
    for _ in range(300):
        message = {key: f"word{n}" for n, key in enumerate(draw.sample(keys, draw.randint(1, 2)))}
        typed = {"content": [message]} if draw.random() < 0.5 else message
        rows.append({"messages": [{"role": "user", "content": "q"}, {"role": "gpt", **typed}]})
    pairs = zip(rows, read(*rows), strict=True)
    kept = [(row, found) for row, found in pairs if reasons([found]) == [None]]
    assert 20 < len(kept) < 200
    for row, found in kept:
        assert str(found.conversation.messages).count("word") == str(row).count("word")
