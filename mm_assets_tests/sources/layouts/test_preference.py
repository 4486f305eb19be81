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
        {
            "messages": [ASKED, GOOD],
            "rejected_messages": [ASKED, BAD],
            "rejected_images": ["1.png"],
        },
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
        ({"rejected": "<image1>", "image": "1.png"}, "invalid_message"),
        ({"prompt": "Be kind.", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, "unread_field"),
        ({"rejected": [{"type": "image", "image": "1.png"}]}, "invalid_message"),
        (
            {"chosen": [ASKED, GOOD], "rejected": [ASKED | {"content": "other"}, BAD]},
            "invalid_message",
        ),
    ],
)
def test_a_malformed_pair_is_rejected(read, changes, reason):
    assert spoken(read({"prompt": "q", "chosen": "good", "rejected": "bad"} | changes)) == [reason]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    "row", [{"messages": [ASKED, GOOD]}, {"prompt": "q", "completion": "good"}]
)
def test_an_unpaired_reply_with_a_false_label_is_not_taught(read, name, row):
    liked, disliked = read(row | {"label": True}, row | {"label": False}, name=name)
    assert spoken([liked, disliked]) == [[("user", "q"), ("assistant", "good")], "nothing_to_learn"]
    assert "label is false" in disliked.detail


def test_a_false_label_beside_an_answer_is_metadata(read):
    (found,) = read({"question": "q", "answer": "no", "label": False})
    assert found.conversation.metadata == {"label": False}


@pytest.mark.parametrize(
    "row", [{"messages": [ASKED, GOOD]}, {"prompt": "q", "completion": "good"}]
)
def test_a_row_with_neither_reply_among_pairs_is_an_ordinary_row(read, row):
    found = read(row, {"messages": [ASKED], "chosen": "good", "rejected": "bad"})
    assert spoken(found) == [[("user", "q"), ("assistant", "good")]] * 2
    assert [len(one.conversation.rejected) for one in found] == [0, 1]
