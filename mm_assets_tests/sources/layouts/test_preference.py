import pytest

from mm_assets_tests.kit.validation import spoken

ASKED = {"role": "user", "content": "q"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "chosen": "good", "rejected": "bad"},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"conversations": [ASKED], "chosen": GOOD, "rejected": BAD},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "q", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"messages": [ASKED, GOOD], "chosen": "good", "rejected": "bad"},
        {"messages": [ASKED, GOOD], "rejected_response": "bad"},
        {"query": "q", "response": "good", "rejected_response": "bad"},
    ],
    ids=",".join,
)
def test_every_spelling_of_a_pair_keeps_both_replies(read, name, row):
    (found,) = read(row | {"image": "1.png"}, name=name)
    assert spoken([found]) == [[("user", 0, "q"), ("assistant", "good")]]
    assert [(m.role, m.parts, m.taught) for m in found.conversation.rejected] == [
        ("assistant", ("bad",), True)
    ]


def test_earlier_replies_are_not_taught_and_the_rejected_one_is_content(read):
    rows = [{"prompt": [ASKED, BAD, ASKED], "chosen": "good", "rejected": text} for text in "xy"]
    first, second = read(*rows)
    assert [message.taught for message in first.conversation.messages] == [False] * 3 + [True]
    assert first.ids["content_id"] != second.ids["content_id"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rejected": None}, "empty_text"),
        ({"chosen": ""}, "empty_text"),
        ({"prompt": None}, "empty_text"),
        ({"chosen": "<image>", "image": "1.png"}, "invalid_message"),
        ({"rejected": "<image>", "image": "1.png"}, "invalid_message"),
        ({"rejected": [{"type": "image", "image": "1.png"}]}, "invalid_message"),
        (
            {"chosen": [ASKED, GOOD], "rejected": [ASKED | {"content": "other"}, BAD]},
            "invalid_message",
        ),
    ],
)
def test_a_malformed_pair_is_rejected(read, changes, reason):
    assert spoken(read({"prompt": "q", "chosen": "good", "rejected": "bad"} | changes)) == [reason]
