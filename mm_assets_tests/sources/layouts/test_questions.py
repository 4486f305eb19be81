"""Evaluation rows are read for their questions and pictures, whatever else they hold."""

import pytest

from mm_assets.sources.layouts.questions import Questions
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.corpus import write_rows
from mm_assets_tests.kit.validation import open_source, partitions


def questions(folder, row):
    source = open_source(write_rows(folder / "a.jsonl", [row]), layout=Questions.name)
    (found,) = source.rows(partitions(source)[0], None)
    conversation = found.conversation()
    texts = ["".join(message.texts) for message in conversation.messages]
    return texts, [picture.content for picture in conversation.media]


@pytest.mark.parametrize(
    "row",
    [
        said([{"type": "image", "image": "1.png", "max_pixels": 9}, {"text": "q"}], weight=0),
        said("<img>1.png</img>\nq"),
        {"question": "q", "image": {"<image_00>": "1.png"}, "choices": "odd", "answer": 9},
        {"question": "q", "image": "1.png", "image_url": "https://example.invalid/1"},
        {"question": "q", "image_1": "1.png", "image_2": None, "has_image": True, "num_images": 1},
        {"question": "q", "figure": "1.png", "bbox": [1, 2]},
    ],
    ids=",".join,
)
@pytest.mark.usefixtures("read")
def test_the_question_and_its_picture_are_found(tmp_path, row):
    assert questions(tmp_path, row) == (["q"], ["1.png"])


def test_options_are_worded_as_in_training(tmp_path):
    row = {"question": "q", "hint": "h", "A": "x", "B": "y"}
    assert questions(tmp_path, row) == (["q", "h\nA. x\nB. y"], [])
