import json

import pytest

from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.validation import reasons, results, spoken

PLAIN = [("user", "q"), ("assistant", "a")]


def by(*turns, **fields):
    return {"messages": [{"role": role, "content": text} for role, text in turns], **fields}


def taught(row):
    return [message.taught for message in row.conversation.messages]


def test_roles_have_other_names_and_an_unknown_one_is_named(read):
    rows = [by(("Human", "q"), (role, "a")) for role in ("gpt", "bot", "model", "narrator")]
    found = read(*rows)
    assert spoken(found) == [PLAIN, PLAIN, PLAIN, "unknown_role"]
    assert "'narrator'" in found[3].detail


def test_each_row_has_its_own_system_prompt_and_a_system_turn_outranks_the_field(read):
    rows = [
        by(*PLAIN, system="s"),
        by(*PLAIN, system_prompt="s"),
        by(("system", "s"), *PLAIN, system="other"),
        by(*PLAIN, system=""),
    ]
    assert spoken(read(*rows)) == [[("system", "s"), *PLAIN]] * 3 + [PLAIN]


def test_a_part_goes_by_its_type_and_its_text_has_three_names(read):
    parts = [
        {"type": "text", "text": None, "image": None, "index": None, name: name}
        for name in ("text", "value", "content")
    ]
    assert spoken(read(said(parts, "a"))) == [[("user", "textvaluecontent"), ("assistant", "a")]]


def test_a_number_or_a_truth_value_is_its_text_as_typed(tmp_path):
    typed = ["0", "1.50", "1e3", "false"]
    lines = (f'{{"query": "q", "answer": {answer}}}\n' for answer in [*typed, "NaN"])
    (tmp_path / "a.json").write_text("".join(lines))
    expected = [[("user", "q"), ("assistant", text)] for text in typed]
    assert spoken(results(tmp_path)) == [*expected, "empty_text"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (said("q", " \n"), "empty_text"),
        (said(None, "a", image="1.png"), "empty_text"),
        ({"messages": None}, "empty_text"),
        ({"messages": []}, "empty_text"),
        ({"messages": "q a"}, "invalid_message"),
        ({"messages": ["q", "a"]}, "invalid_message"),
        (by(("assistant", "a")), "invalid_message"),
        (said([{"type": "file"}], "a"), "invalid_message"),
        (said([{"type": "image", "index": "x"}], "a", image="1.png"), "invalid_message"),
        (said("q", "a", tools="search"), "invalid_message"),
        (said([["q"]], "a"), "invalid_text"),
        (said("q"), "nothing_to_learn"),
        (said("<audio>q", "a", audios=["a.wav"]), "unsupported_media"),
        (said([{"type": "input_audio"}], "a"), "unsupported_media"),
        (said("q", "a" * 100), "row_too_large"),
        (said("q", "a", images=["1.png"] * 3), "row_too_large"),
        (said("q", "a", videos=[], audio=None, images=[], tools=""), None),
    ],
)
def test_a_malformed_row_is_rejected_alone(read, row, reason):
    found = read(said("q", "a"), row, max_text_characters=100, max_references=2)
    assert reasons(found) == [None, reason]


@pytest.mark.parametrize("switch", [{"loss": False}, {"weight": 0}, {"weight": 0.0}])
def test_a_turn_can_be_switched_off(read, switch):
    row, alone = said("q", "a", "q", "b"), said("q", "a")
    row["messages"][1] |= switch
    row["messages"][3] |= {"weight": 1, "loss": None}
    alone["messages"][1] |= switch
    found = read(row, alone)
    assert (taught(found[0]), found[1].reason) == ([False, False, False, True], "nothing_to_learn")


def test_only_the_last_turn_can_be_taught_and_that_is_other_content(read):
    row = said("q", "a", "q", "b")
    (every,), (last,) = read(row), read(row, taught_turns="last")
    assert (taught(every), taught(last)) == ([False, True, False, True], [False] * 3 + [True])
    assert every.ids["content_id"] != last.ids["content_id"]
    assert every.ids["group_id"] == last.ids["group_id"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("spell", [list, json.dumps])
def test_tools_and_their_calls_are_kept(read, name, spell):
    tools = [{"type": "function", "function": {"name": "add"}}]
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}]
    row = by(("user", "q"), ("assistant", None), ("tool", "2"), PLAIN[1], tools=spell(tools))
    row["messages"][1]["tool_calls"] = spell(calls)
    (found,) = read(row, name=name)
    assert spoken([found]) == [[("user", "q"), ("assistant",), ("tool", "2"), ("assistant", "a")]]
    assert taught(found) == [False, True, False, True]
    assert found.conversation.tools == tools
    assert found.conversation.messages[1].extra == {"tool_calls": calls}


def test_a_group_is_the_first_user_turn_with_its_pictures(read):
    found = read(
        said("q", "a", image="1.png", id=1),
        said("q", "a", image="1.png", id=2),
        said("q", "b", "more", "c", image="1.png", system="s"),
        said("q", "a", image="2.png"),
        said("other", "a", image="1.png"),
    )
    for name, firsts in ("group_id", [0, 0, 0, 3, 4]), ("content_id", [0, 0, 2, 3, 4]):
        ids = [row.ids[name] for row in found]
        assert list(map(ids.index, ids)) == firsts


def test_a_blank_system_turn_does_not_hide_the_field(read):
    rows = [by(("system", blank), *PLAIN, system="s") for blank in ("", " ", None)]
    assert spoken(read(*rows)) == [[("system", "s"), *PLAIN]] * 3


def test_a_messages_own_pictures_go_to_its_start(read):
    row = said("q", "a", "more", "b")
    row["messages"][0]["images"], row["messages"][2]["images"] = ["2.png"], ["3.png", "1.png"]
    (found,) = read(row)
    assert spoken([found])[0][::2] == [("user", 0, "q"), ("user", 1, 2, "more")]
    assert [image.width for image in found.conversation.media] == [2, 3, 1]


def test_an_untyped_part_keeps_both_its_picture_and_its_text(read):
    parts = [
        {"text": "q", "image": "1.png"},
        {"image": "1.png", "text": "q"},
        {"text": "q", "audio": "a.wav"},
    ]
    found = spoken(read(*(said([part], "a") for part in parts)))
    assert found == [[("user", 0, "q"), PLAIN[1]]] * 2 + ["unsupported_media"]


def test_a_function_call_is_a_tool_call(read):
    row, call = said("q", "a"), {"name": "add", "arguments": '{"x": 1, "y": null}'}
    row["messages"][1]["function_call"] = call
    extra = read(row)[0].conversation.messages[1].extra
    function = {"name": "add", "arguments": {"x": 1, "y": None}}
    assert extra == {"tool_calls": [{"type": "function", "function": function}]}


def test_several_answers_are_not_joined_though_typed_parts_are(read):
    rows = [
        {"question": "q", "completion": [{"text": text, **kind} for text in "ab"]}
        for kind in ({}, {"type": "text"})
    ]
    assert spoken(read(*rows)) == ["invalid_text", [PLAIN[0], ("assistant", "ab")]]


@pytest.mark.parametrize(
    ("call", "result"), [("function_call", "observation"), ("tool_call", "tool_response")]
)
def test_calls_in_roles_of_their_own_join_their_reply(read, call, result):
    functions = [{"name": "add", "arguments": {"x": x}} for x in (1, 2)]
    calls = [(call, json.dumps(function)) for function in functions]
    row = by(PLAIN[0], ("assistant", "Wait."), *calls, (result, "3"), PLAIN[1])
    (found,) = read(row | {"tools": json.dumps([{"name": "add"}])})
    assert spoken([found]) == [[PLAIN[0], ("assistant", "Wait."), ("tool", "3"), PLAIN[1]]]
    assert taught(found) == [False, True, False, True]
    assert found.conversation.messages[1].extra == {
        "tool_calls": [{"type": "function", "function": function} for function in functions]
    }
    assert found.conversation.tools == [{"name": "add"}]


@pytest.mark.parametrize(
    "call", ["add(1)", '{"name": "add", "arguments": "{x"}', '{"name": "add", "parameters": {}}']
)
def test_a_call_that_cannot_be_read_is_not_taught_as_text(read, call):
    assert reasons(read(by(PLAIN[0], ("function_call", call)))) == ["invalid_message"]


def test_parquet_does_not_give_a_call_the_arguments_of_other_calls(read):
    calls = [[{"type": "function", "function": {"name": "f", "arguments": {k: 1}}}] for k in "xy"]
    rows = [said("q", None), said("q", None)]
    for row, own in zip(rows, calls, strict=True):
        row["messages"][1]["tool_calls"] = own
    found = read(*rows, name="a.parquet")
    assert [row.conversation.messages[1].extra["tool_calls"] for row in found] == calls


def test_replies_inside_a_prompt_are_not_taught_but_those_of_a_history_are(read):
    (trl,) = read({"prompt": said("p", "a", "q")["messages"], "completion": "b"})
    (alpaca,) = read({"history": [["p", "a"]], "instruction": "q", "output": "b"})
    assert taught(trl) == [False, False, False, True]
    assert taught(alpaca) == [False, True, False, True]
