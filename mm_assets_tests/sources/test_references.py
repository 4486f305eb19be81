from hypothesis import given
from hypothesis import strategies as st

from mm_assets.sources.layouts.zebra import referenced_keys, trajectory
from mm_assets.sources.facts import Picture, Text
from mm_assets_tests.kit.corpus import reference

SHOWN, DRAWN = reference("problem_image_1"), reference("reasoning_image_1")

PIECES = [SHOWN, DRAWN, "<image_start>[", "]<image_end>", "[", "]", " ", "\n", "{x}", "é"]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


def turns(question, trace, answer, strip=False):
    return trajectory(
        question, trace, answer, answer_format="\nAnswer: {answer}", strip_thought_prefixes=strip
    )


def test_pictures_are_numbered_across_both_turns_and_the_answer_joins_the_last_text():
    made = turns(f"{SHOWN} Why?", f"Look.{DRAWN} So.", "{0}")
    assert made.user == (Picture(0), Text(" Why?"))
    assert made.assistant == (Text("Look."), Picture(1), Text(" So.\nAnswer: {0}"))


def test_a_key_in_prose_and_a_reference_in_the_answer_stay_text():
    made = turns("See [problem_image_1].", DRAWN, SHOWN)
    assert made.user == (Text("See [problem_image_1]."),)
    assert made.assistant == (Picture(0), Text(f"\nAnswer: {SHOWN}"))


def test_thought_prefixes_go_from_the_trace_alone():
    made = turns("THOUGHT 0: q", f"THOUGHT 0: {DRAWN}\nTHOUGHT 12: b", "THOUGHT 1: a", strip=True)
    assert made.user == (Text("THOUGHT 0: q"),)
    assert made.assistant == (Picture(0), Text("\nb\nAnswer: THOUGHT 1: a"))


@given(texts, texts, texts)
def test_a_trajectory_loses_no_character(question, trace, answer):
    made = turns(question, trace, answer)
    keys = referenced_keys(question) + referenced_keys(trace)

    def typed(turn):
        return "".join(e.text if isinstance(e, Text) else reference(keys[e.index]) for e in turn)

    assert typed(made.user) == question
    assert typed(made.assistant) == f"{trace}\nAnswer: {answer}"
    assert Text("") not in made.user + made.assistant
