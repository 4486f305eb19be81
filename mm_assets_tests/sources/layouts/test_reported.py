"""Inputs made after public bug reports. They lie beside the conformance set."""

import pytest

from mm_assets.sources.validation import Reject
from mm_assets_tests.kit.validation import results

COLOURS = ["red", "green", "blue", "yellow"]
OPTIONS = "A. red\nB. green\nC. blue\nD. yellow"


def named(question, replies=COLOURS):
    return [[f"[0]{question}", f"*{reply}"] for reply in replies]


def transcript(row):
    """A picture is its number in brackets, and a taught turn starts with a star."""
    if isinstance(row, Reject):
        return f"{row.reason}: {row.detail}"
    return [
        "*" * message.taught
        + "".join(part if isinstance(part, str) else f"[{part}]" for part in message.parts)
        + "".join(str(call["function"]) for call in message.extra.get("tool_calls", ()))
        for message in (*row.conversation.messages, *row.conversation.rejected)
    ]


EXPECTED = {
    "json-parts": named("Colour?", COLOURS[:3]),
    "class-label": named("Name the colour."),
    "choices": [
        *named(f"Which option names the colour?\nLook at the middle.\n{OPTIONS}", "ABCD"),
        *named(f"Pick the colour shown.\n{OPTIONS}", "ABCD"),
    ],
    "answer-lists": [
        *named("Shade?", ["red", "blue"]),
        *named("Colour?", ["red", "blue", "green"]),
    ],
    "answers-plural": named("Colour?"),
    "question-and-text": [("unread_field", "'question'")] * 4,
    "kto-tag": [*named("Colour?", ["red"]), ("nothing_to_learn",), *named("Colour?", ["blue"])],
    "loss-flags": [
        ["[0]Colour?", "WRONG", "Look again.", "*red"],
        ("unread_field", "'step_loss_mask'"),
        ("unread_field", "'loss_mask'"),
        ["[0]Colour?", "WRONG", "Look again.", "*yellow"],
    ],
    "rejected-images": [
        *[("unread_field", "'rejected_images'")] * 2,
        ["[0]Name the colour.", "*yellow", "*grey"],
    ],
    "swift-objects": [("unread_field", "'objects'", "reply_template")] * 3,
    "part-pixel-limits": [
        ["[0]Plain?", "*A crate."],
        ("unread_field", "'max_pixels'"),
        ("unread_field", "'resized_height'", "ignore_fields"),
    ],
    "inline-img-tag": [["Picture 1: [0]Name the colour.", f"*{one}"] for one in COLOURS],
    "numbered-markers": [
        ["[0]Colour?", f"*{one}", "[1]And this?", f"*{other}"]
        for one, other in zip(COLOURS, [*COLOURS[1:], "red"], strict=True)
    ],
    "minicpm-dict": [["[0]Colour?", "*red", "[1]And this?", "*blue"], ["[0]Colour?", "*green"]],
    "history-pictures": [
        ["[0]What colour is this?", "*red", "[1]And this?", "*green", "[2]And this one?", "*blue"]
    ],
    "address-for-picture": [("web_address",)] * 2,
    "observation-role": [
        [
            "[0]What is in the corner?",
            "*{'name': 'zoom', 'arguments': {'level': 2}}",
            "Enlarged: [1]",
            "*A blue patch.",
        ],
        ["[0]Colour?", "*green"],
        [
            "[0]What is at the top?",
            "*{'name': 'zoom', 'arguments': {'level': 3}}",
            "[1]",
            "*A blue patch.",
        ],
    ],
    "alpaca": named("Name the colour.\nOne word."),
}


@pytest.mark.parametrize("folder", EXPECTED)
def test_a_reported_row_is_read_as_meant_or_rejected_by_name(conformance, folder):
    found = map(transcript, results(conformance.parent / "reported" / folder))
    for row, expected in zip(found, EXPECTED[folder], strict=True):
        if isinstance(expected, tuple):
            assert [word for word in expected if word in row] == list(expected), row
        else:
            assert row == expected
