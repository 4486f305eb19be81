"""A row of nothing but words takes a short way through its layout, to the same end."""

import hashlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_assets.conversation import Conversation, Message
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Record
from mm_assets.sources.containers.json_text import parse_line
from mm_assets.sources.layouts.chat import ChatLayout
from mm_assets.sources.layouts.messages import Messages
from mm_assets.sources.layouts.turns import TurnReader

WORDS = ["Red.", " It is. ", "é", "A long, long answer."]
ODD = ["", " \n", "<image>", "<video>", "@", "\ud800", '[{"type": "image"}]', 7, None, ["a"]]
ROLES = ["user", "assistant", "user", "gpt", "system", "tool", " User", "tool_call", "narrator"]
MESSAGE = st.builds(
    lambda keys, role, text, more: dict(zip(keys, (role, text), strict=True)) | more,
    st.sampled_from([("role", "content"), ("from", "value"), ("role", "content"), ("role", "x")]),
    st.sampled_from(ROLES),
    st.sampled_from(WORDS * 8 + ODD),
    st.sampled_from([{}] * 9 + [{"loss": False}, {"name": "Ann"}]),
)
FIELDS = [{}, {}, {"id": 3}, {"system": "Be brief."}, {"kto_tag": False}, {"answer": "Blue."}]
SETTINGS = [{}, {"taught_turns": "last"}, {"image_placeholder": "@"}, {"max_text_characters": 30}]


def read(row, chosen):
    try:
        return Messages(Settings(**chosen)).read(Record(0, parse_line(json.dumps(row))))
    except RowRejected as rejected:
        return rejected.args


def test_the_short_way_gives_the_same_conversation_or_the_same_reject(monkeypatch):
    asked = {"role": "user", "content": "What?"}

    @settings(max_examples=400)
    @given(st.lists(MESSAGE, max_size=3), *map(st.sampled_from, ([0, 1, 1], FIELDS, SETTINGS)))
    def check(messages, asks, fields, chosen):
        row = {"messages": [asked] * asks + messages, **fields}
        with monkeypatch.context() as patch:
            patch.setattr(TurnReader, "_plain", lambda *_: None)
            patch.setattr(ChatLayout, "_plain_messages", lambda *_: ())
            expected = read(row, chosen)
        assert read(row, chosen) == expected

    check()


@pytest.mark.parametrize("kind", ["image", "image_url", "video", "\\u0069mage"])
def test_parts_that_are_spelled_as_json_are_never_taken_for_a_question(kind):
    asked = f'[{{"type": "{kind}"}}, {{"type": "text", "text": "What?"}}]'
    row = {"messages": [{"role": "user", "content": asked}, {"role": "gpt", "content": "Red."}]}
    assert read(row, {}) == ("invalid_message", "a turn's parts are JSON text, not a list")


def test_a_content_id_is_of_the_standard_librarys_json_whatever_characters_it_has():
    for text in (f"a{chr(code)}b" for code in (*range(256), 0x2028, 0x1F642)):
        spelled = json.dumps([[["user", [text], False, {}]], [], []], separators=(",", ":"))
        expected = hashlib.sha256(spelled.encode()).hexdigest()
        assert Conversation((Message("user", (text,)),)).content_id == expected
