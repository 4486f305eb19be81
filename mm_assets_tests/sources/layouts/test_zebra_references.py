from hypothesis import assume, given
from hypothesis import strategies as st

from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.zebra import Zebra
from mm_assets_tests.kit.corpus import ANSWER, QUESTION, TRACE, reference

SHOWN, DRAWN = reference("problem_image_1"), reference("reasoning_image_1")

PIECES = ["<image_start>[", "]<image_end>", "[", "]", " ", "\n", "{x}", "é"]
texts = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


def read(question, trace, answer, strip=False):
    settings = Settings(answer_format="\nAnswer: {answer}", strip_thought_prefixes=strip)
    return Zebra(settings).read(Record(0, {QUESTION: question, TRACE: trace, ANSWER: answer}))


def turns(*row, **options):
    return [message.parts for message in read(*row, **options).messages]


def test_pictures_are_numbered_across_both_turns_and_the_answer_joins_the_last_text():
    made = turns(f"{SHOWN} Why?", f"Look.{DRAWN} So.", "{0}")
    assert made == [(0, " Why?"), ("Look.", 1, " So.\nAnswer: {0}")]


def test_a_key_in_prose_and_a_reference_in_the_answer_stay_text():
    made = turns("See [problem_image_1].", DRAWN, SHOWN)
    assert made == [("See [problem_image_1].",), (0, f"\nAnswer: {SHOWN}")]


def test_thought_prefixes_go_from_the_trace_alone():
    made = turns("THOUGHT 0: q", f"THOUGHT 0: {DRAWN}\nTHOUGHT 12: b", "THOUGHT 1: a", strip=True)
    assert made == [("THOUGHT 0: q",), (0, "\nb\nAnswer: THOUGHT 1: a")]


@given(st.tuples(texts, texts), st.tuples(texts, texts), st.tuples(texts, texts))
def test_a_conversation_loses_no_character(asked, reasoned, answered):
    question, trace, answer = SHOWN.join(asked), DRAWN.join(reasoned), DRAWN.join(answered)
    try:
        made = read(question, trace, answer)
    except RowRejected as rejected:
        # The pieces may spell a reference of their own.
        assume(rejected.reason not in ("question_role_anomaly", "unknown_trace_image_role"))
        raise

    def typed(parts):
        return "".join(p if isinstance(p, str) else reference(made.media[p].key) for p in parts)

    user, assistant = (message.parts for message in made.messages)
    assert typed(user) == question
    assert typed(assistant) == f"{trace}\nAnswer: {answer}"
    assert "" not in user + assistant
