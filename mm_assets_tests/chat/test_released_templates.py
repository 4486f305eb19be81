"""Every vision template in TRL, held to its generation prompt and to its training variant."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_assets.chat.writer import Writer
from mm_assets.errors import RowRejected
from mm_assets_tests.kit.released import FOLDER, SEEING, Released, source_of


def user(text):
    return {"role": "user", "content": [{"type": "text", "text": text}]}


def reply(text="", **more):
    return {"role": "assistant", "content": [{"type": "text", "text": text}] * bool(text), **more}


LEVEL = {"level": {"type": "integer", "description": "How far."}}
ZOOM = {
    "name": "zoom",
    "description": "Enlarges.",
    "parameters": {"type": "object", "properties": LEVEL, "required": ["level"]},
}
TOOLS = [{"type": "function", "function": ZOOM}]
CALL = {"name": "zoom", "arguments": {"level": 27}}
CALLS = [{"id": "call00001", "type": "function", "function": CALL}]
RESULT = {"role": "tool", "name": "zoom", "tool_call_id": "call00001", "content": "Enlarged"}
ASKED = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
SYSTEM = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
MAZE, SURE, YES = reply("A maze."), user("Sure?"), reply("Yes.")
THOUGHTS = [ASKED, MAZE | {"reasoning_content": "Walls."}, SURE, YES | {"reasoning_content": "Hm."}]


def vision_templates():
    """Of each model's revisions, the default run takes the first and the last."""
    names = [
        path.stem
        for path in FOLDER.glob("*.jinja")
        if "training" not in path.stem and re.search("""["']image["']""", path.read_text())
    ]
    # These answer a picture with a note that they cannot see it.
    names = [name for name in names if not re.fullmatch(r"glm5_\d(_v\d+)?", name)]
    revisions = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        revisions.setdefault(re.sub(r"_v\d+$", "", name), []).append(name)
    return [
        pytest.param(name, marks=[] if name in (some[0], some[-1]) else [pytest.mark.slow])
        for some in revisions.values()
        for name in some
    ]


@pytest.fixture(scope="module", params=vision_templates())
def released(request, tmp_path_factory):
    return Released(request.param, tmp_path_factory.mktemp("released"))


def stripped(runs):
    return [run.strip() for run in runs]


def require_as_at_inference(released, chat, tools=(), **variables):
    """Gives the taught runs. Each is what the same reply gives as the only taught turn."""
    text, runs, _ = released.ours(chat, tools)
    numbers = [n for n, message in enumerate(chat) if message["role"] == "assistant"]
    done = 0
    for number, run in zip(numbers, runs, strict=True):
        prompt = released.stock(chat[:number], tools, add_generation_prompt=True, **variables)
        history = [message | {"taught": False} for message in chat[:number]]
        assert released.ours([*history, chat[number]], tools)[0].startswith(prompt)
        said = chat[number - 1]["content"]
        said = said if isinstance(said, str) else said[-1]["text"]
        done = text.index(said, done) + len(said)
        opening = prompt.rpartition(said)[2]
        assert re.match(f"{re.escape(opening)}\n?{re.escape(run)}", text[done:])
        assert re.search(r"(</s>|<[|\uff5c][^<>]+>|<turn\|>|<end_of_\w+>)$", run)
    return runs


def require_variants_runs(released, runs, chat, tools=(), **variables):
    """A variant may write earlier turns as history, and leave open a block that it prompts."""
    if variant := released.training_variant(chat, tools, **variables):
        for ours, theirs in zip(stripped(runs), stripped(variant[1]), strict=True):
            assert ours.removeprefix("</think>") == theirs.removeprefix("</think>")


@pytest.mark.parametrize("chat", [[ASKED, MAZE], [ASKED, MAZE, SURE, YES]], ids=["one", "two"])
def test_replies_open_as_at_inference_and_are_those_of_the_variant(released, chat):
    runs = require_as_at_inference(released, chat)
    assert all(text in run for text, run in zip(["A maze.", "Yes."], runs, strict=False))
    require_variants_runs(released, runs, chat)


def test_one_turn_has_the_variants_ids(released):
    text, _, ids = released.ours([ASKED, MAZE])
    variant = released.training_variant([ASKED, MAZE])
    prompt = released.stock([ASKED], add_generation_prompt=True)
    expected = variant[0] if variant else released.stock([ASKED, MAZE])
    assert text == expected or not expected.startswith(prompt)
    assert ids == released.tokenizer.encode(text).ids


def test_a_system_prompt_is_written_as_text_and_not_taught(released):
    text, runs, _ = released.ours([SYSTEM, ASKED, MAZE])
    assert (text.count("Be brief."), "'text'" in text) == (1, False)
    assert runs == released.ours([ASKED, MAZE])[1]


def test_reasoning_is_taught_in_every_turn_or_rejects_the_row(released):
    both = [m | {"thinking": m["reasoning_content"]} if m != ASKED else m for m in THOUGHTS[:2]]
    if "Walls." not in released.stock(both, enable_thinking=True):
        with pytest.raises(RowRejected, match="template_drops_reasoning"):
            released.ours(THOUGHTS)
        return
    first, second = require_as_at_inference(released, THOUGHTS, enable_thinking=True)
    assert first == second.replace("Hm.", "Walls.").replace("Yes.", "A maze.")
    if variant := released.training_variant(THOUGHTS, enable_thinking=True):
        assert second.strip() == variant[1][-1].strip()


def test_a_call_is_taught_and_its_result_is_not_or_the_row_is_rejected(released):
    chat = [ASKED, reply(tool_calls=CALLS), RESULT, MAZE]
    if "tool_calls" not in released.source:
        with pytest.raises(RowRejected, match=r"template_drops_tools.*cannot write tool calls"):
            released.ours(chat, TOOLS)
        return
    called, answered = runs = require_as_at_inference(released, chat, TOOLS)
    assert ("zoom" in called, "27" in called, "A maze." in answered) == (True, True, True)
    assert "Enlarged" not in called + answered
    assert "\\" not in called
    if (
        released.name != "diffusion_gemma"
    ):  # Its variant leaves out a header that the model must write.
        require_variants_runs(released, runs, chat, TOOLS)
    text, same, _ = released.ours(chat, [ZOOM])
    assert (same, "Enlarges." in text) == (runs, True)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10", "qwen3_6", "glm5_3_flash"])
def test_the_text_beside_a_call_is_taught_once_before_the_result(name, tmp_path):
    chat = [ASKED, reply("Let me look.", tool_calls=CALLS), RESULT, MAZE, SURE, YES]
    text, (called, answered, _), _ = Released(name, tmp_path).ours(chat, TOOLS)
    assert ("Let me look." in called, text.count("Let me look.")) == (True, 1)
    assert text.index(called) < text.index("Enlarged") < text.index(answered)


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "qwen3_5_think", "qwen3_6", "glm5_3_flash"])
def test_thinking_templates_give_the_variants_very_ids_and_labels(name, tmp_path):
    released = Released(name, tmp_path)
    calling = [ASKED, reply(tool_calls=CALLS), RESULT, MAZE, SURE, YES]
    for chat, tools, variables in [(calling, TOOLS, {}), (THOUGHTS, (), {"enable_thinking": True})]:
        _, runs, ids = released.ours(chat, tools)
        text, expected = released.training_variant(chat, tools, **variables)
        assert (ids, runs) == (released.tokenizer.encode(text).ids, stripped(expected))


def test_template_variables_decide_the_opening_unless_the_row_reasons(tmp_path):
    released = Released("qwen3_6", tmp_path, template_variables={"enable_thinking": "false"})
    runs = require_as_at_inference(released, [ASKED, MAZE, SURE, YES], enable_thinking=False)
    assert runs == ["A maze.<|im_end|>", "Yes.<|im_end|>"]
    typed = [ASKED, reply("<think>Walls.</think>A maze."), SURE, reply("<think>Hm.</think>Yes.")]
    expected = ["Walls.\n</think>\n\nA maze.<|im_end|>", "Hm.\n</think>\n\nYes.<|im_end|>"]
    assert released.ours(THOUGHTS)[1] == released.ours(typed)[1] == expected


def test_replies_that_are_not_taught_stay_as_inference_shows_them(tmp_path):
    released, chat = Released("qwen3_6", tmp_path), [*THOUGHTS]
    chat[1] = chat[1] | {"taught": False}
    assert released.ours(chat)[0] == released.stock(THOUGHTS, enable_thinking=True)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_6", "idefics3", "glm5_3_flash"])
def test_a_greeting_before_the_first_question_is_taught(name, tmp_path):
    runs = Released(name, tmp_path).ours([reply("Hello."), ASKED, MAZE])[1]
    assert ["Hello." in runs[0], "A maze." in runs[1], len(runs)] == [True, True, 2]


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_6", "gemma4_v10"])
def test_a_greeting_is_not_taken_for_the_same_words_elsewhere(name, tmp_path):
    released, system = Released(name, tmp_path), {"role": "system", "content": "Open with Hello."}
    chat = [system, reply("Hello."), ASKED, reply("Hello.")]
    ids, labels = released.labelled(chat)
    untaught = released.decode(id_ for id_, label in zip(ids, labels, strict=True) if label < 0)
    assert ("Open with Hello." in untaught, untaught.count("Hello.")) == (True, 1)


@pytest.mark.parametrize("name", ["gemma4_v5", "mistral_medium_3_5"])
def test_turns_that_a_template_joins_are_one_reply(name, tmp_path):
    released = Released(name, tmp_path)
    chat = [ASKED, reply("Let me look."), reply(tool_calls=CALLS), RESULT, MAZE, YES]
    text, (called, answered), _ = released.ours(chat, TOOLS)
    assert text.replace("<|channel>thought\n<channel|>", "") == released.stock(chat, TOOLS)
    assert (called.startswith("Let me look."), "zoom" in called) == (True, True)
    assert re.fullmatch(r"A maze\.\s*Yes\.(</s>|<turn\|>)", answered)
    with pytest.raises(RowRejected, match="does not keep turn 1 apart"):
        released.ours([ASKED, MAZE | {"taught": False}, YES])


@pytest.mark.parametrize("name", ["gemma4_v10", "muse_spark", "qwen3_vl"])
def test_results_without_ids_answer_the_calls_in_order(name, tmp_path):
    def chat(*ids):
        functions = [CALL, CALL | {"name": "crop"}]
        calls = [{"type": "function", "function": function} for function in functions]
        results = [{"role": "tool", "content": text} for text in ("Enlarged", "Cropped")]
        for id_, call, result in zip(ids, calls, results, strict=False):
            call["id"] = result["tool_call_id"] = id_
        return [ASKED, reply(tool_calls=calls), *results, MAZE]

    released = Released(name, tmp_path)
    assert released.ours(chat(), TOOLS) == released.ours(chat("first", "second"), TOOLS)


def test_a_template_that_demands_ids_takes_a_row_without_them(tmp_path):
    calls, result = [{"type": "function", "function": CALL}], {"role": "tool", "content": "Done"}
    chat = [ASKED, reply(tool_calls=calls), result, MAZE]
    text, (called, _), _ = seeing("mistral_nemo", tmp_path).ours(chat, TOOLS)
    assert re.search(r'"id": "(\w{9})"', called)[1] == re.search(r'"call_id": "(\w+)"', text)[1]


def test_a_long_chat_is_written_as_its_rounds_are_and_not_once_for_each(tmp_path, monkeypatch):
    released, chat = Released("qwen3_6", tmp_path), [ASKED, MAZE]
    for n in range(60):
        chat += [user(f"Step {n % 3}?"), reply(f"Go {n % 2}.", reasoning_content=f"Turn {n}.")]
    turns, write = [], Writer.write
    monkeypatch.setattr(Writer, "write", lambda *a, **k: turns.append(len(a[1])) or write(*a, **k))
    _, runs, ids = released.ours(chat)
    text, expected = released.training_variant(chat, enable_thinking=True)
    assert (ids, runs) == (released.tokenizer.encode(text).ids, stripped(expected))
    assert sum(turns) < 15 * len(chat)


def test_white_space_that_the_template_trims_changes_no_label(tmp_path):
    released = Released("qwen3_6", tmp_path)
    assert released.ours([ASKED, reply("\n A maze.\n")]) == released.ours([ASKED, MAZE])


def seeing(name, folder):
    return Released(name, folder, SEEING + source_of(name))


def as_text(chat):
    return [m if m["role"] in ("user", "tool") else m | {"content": _text(m)} for m in chat]


def _text(message):
    return "".join(part["text"] for part in message["content"])


@pytest.mark.parametrize("name", ["mistral_nemo", "mistral_7b_v0_3"])
def test_a_template_that_checks_alternation_takes_a_tool_row(name, tmp_path):
    released, chat = (
        seeing(name, tmp_path),
        [ASKED, reply(tool_calls=CALLS), RESULT, MAZE, SURE, YES],
    )
    text, runs, _ = released.ours(chat, TOOLS)
    assert text == released.stock(as_text(chat), TOOLS)
    assert [run.endswith("</s>") and "Enlarged" not in run for run in runs] == [True] * 3


def test_a_system_prompt_that_only_inference_writes_is_kept_or_rejects_the_row(tmp_path):
    released = seeing("mistral_nemo", tmp_path)
    prompt = released.stock(as_text([SYSTEM, ASKED]), add_generation_prompt=True)
    assert released.ours([SYSTEM, ASKED, MAZE])[0] == f"{prompt}A maze.</s>"
    with pytest.raises(RowRejected, match=r"template_alters_text.*the system's"):
        released.ours([SYSTEM, ASKED, MAZE, SURE, YES])


def test_a_template_that_wants_arguments_as_text_gets_json(tmp_path):
    chat = [ASKED, reply(tool_calls=CALLS), RESULT, MAZE]
    called, _ = seeing("deepseekv3_v5", tmp_path).ours(chat)[1]
    assert '{"level": 27}' in called


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("phi3_5", "{}<|end|>"),
        ("gptoss", "<|channel|>final<|message|>{}<|return|>"),
        ("deepseek_r1_distill", "</think>\n\n{}<\uff5cend\u2581of\u2581sentence\uff5c>"),
    ],
)
def test_a_last_turn_may_open_and_end_in_a_way_of_its_own(name, expected, tmp_path):
    runs = seeing(name, tmp_path).ours([ASKED, MAZE, SURE, YES])[1]
    assert runs == [expected.format("A maze."), expected.format("Yes.")]


def test_thinking_tags_in_a_reply_are_tokens_even_where_they_are_special(tmp_path):
    released = Released("qwen3_6", tmp_path, special=["<think>", "</think>"])
    assert released.ours([ASKED, reply("<think>Walls.</think>A maze.")]) == released.ours(
        THOUGHTS[:2]
    )


STEPS = st.tuples(st.integers(0, 2), st.booleans(), st.booleans(), st.booleans())
"""Of a reply: how many calls it makes, and whether it has text, reasons and is taught."""


@pytest.mark.parametrize("name", ["gemma4_v10", "qwen3_6", "glm5_3_flash", "mistral_medium_3_5"])
def test_in_any_chat_the_taught_turns_are_taught_once_and_nothing_else_is(name, tmp_path):
    released = Released(name, tmp_path)

    @settings(max_examples=25)
    @given(st.lists(STEPS, min_size=1, max_size=4))
    def check(steps):
        chat, wanted, shown = [ASKED], [], []
        for n, (count, speaks, reasons, taught) in enumerate(steps):
            calls = [
                {"id": f"call{n}000{k}", "type": "function", "function": CALL} for k in range(count)
            ]
            text, taught = f"said{n}" * (speaks or not calls), taught or not n
            more = {"tool_calls": calls, "reasoning_content": f"thought{n}" * reasons}
            chat.append(reply(text, taught=taught, **{k: v for k, v in more.items() if v}))
            wanted += [({text, more["reasoning_content"]} - {""}, count)] * taught
            chat += [RESULT | {"tool_call_id": c["id"], "content": f"r_{c['id']}"} for c in calls]
            chat += [user(f"asked{n}")] * (not calls)
            shown += [f"r_{call['id']}" for call in calls] or [f"asked{n}"]
        text, runs, _ = released.ours(chat, TOOLS)
        marks = r"(?:said|thought|asked|r_call)\d+"
        assert [({*re.findall(marks, run)}, run.count("zoom")) for run in runs] == wanted
        assert re.findall(r"(?:asked|r_call)\d+", text) == shown
        assert len(said := re.findall(r"said\d", text)) == len({*said})

    check()
