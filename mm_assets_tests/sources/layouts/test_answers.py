"""Multiple choice and lists of answers."""

import pandas as pd
import pytest
from datasets import ClassLabel, Dataset

from mm_assets.errors import ShardError
from mm_assets_tests.kit.validation import results, spoken

ANIMALS = ["cat", "dog", "owl"]
LETTERED = "Which?\nA. cat\nB. dog\nC. owl"


def reply(found):
    return [row if isinstance(row, str) else row[-1][1] for row in spoken(found)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ANIMALS, "answer": 1, "hint": ""},
        {"options": ANIMALS, "answer": "1"},
        {"options": str(ANIMALS), "answer": "B"},
        {"choices": ANIMALS, "answer": "dog"},
        {"choices": ANIMALS, "answer": "(b)"},
        {"choices": ANIMALS, "answers": ["B. Dog"]},
        {"options": ["(A) cat", "(B) dog", "(C) owl"], "answer": "B"},
        {"options": {"A": "cat", "B": "dog", "C": "owl", "D": None}, "answer": "B"},
        {"choices": {"text": ANIMALS, "label": ["A", "B", "C"]}, "answer": "B"},
        {"A": "cat", "B": "dog", "C": "owl", "D": "nan", "hint": "nan", "answer": "B"},
        {"choice_a": "cat", "choice_b": "dog", "choice_c": "owl", "answer": "B"},
        {"query": LETTERED, "choices": ANIMALS, "answer": "dog"},
    ],
    ids=str,
)
def test_options_follow_the_question_and_the_reply_is_the_letter(read, name, fields):
    found = read({"question": "Which?", **fields}, name=name)
    assert spoken(found) == [[("user", LETTERED), ("assistant", "B")]]


def test_a_hint_comes_before_the_options_and_no_options_is_an_open_question(read):
    found = read(
        {"question": "Which?", "hint": "It barks.", "choices": ANIMALS[:2], "answer": 1},
        {"question": "How many?", "hint": "Count.", "choices": [], "answer": 7},
        {"question": "How much?", "options": "[]", "answer": "['24/7', '3.429']"},
        {"question": "Is it red?", "choices": ["False", "True"], "answer": True},
    )
    assert spoken(found) == [
        [("user", "Which?\nIt barks.\nA. cat\nB. dog"), ("assistant", "B")],
        [("user", "How many?\nCount."), ("assistant", "7")],
        [("user", "How much?"), ("assistant", "24/7")],
        [("user", "Is it red?\nA. False\nB. True"), ("assistant", "B")],
    ]


def test_options_may_be_pictures(read):
    row = {"question": "Like <image 1>?", "options": "['<image 3>', '<image 2>']", "answer": "A"}
    (found,) = read(row | {f"image_{n}": f"{n}.png" if n < 4 else None for n in range(1, 8)})
    assert spoken([found]) == [[("user", "Like ", 0, "?\nA. ", 1, "\nB. ", 2), ("assistant", "A")]]
    assert [image.width for image in found.conversation.media] == [1, 3, 2]


@pytest.mark.parametrize(
    ("options", "answer", "expected"),
    [
        (["1", "2", "3"], 2, "C"),
        (["1", "2", "3"], "2", "ambiguous_field"),
        (["10", "20"], "20", "B"),
        (["B", "A"], "A", "ambiguous_field"),
        (ANIMALS, "A, C", "A, C"),
        (ANIMALS, [0, 2], "invalid_text"),
        (ANIMALS, "D", "invalid_text"),
        (ANIMALS, "?", "invalid_text"),
        (ANIMALS, None, "empty_text"),
        ("cat or dog", "A", "invalid_text"),
        (list(map(str, range(100, 127))), 0, "invalid_text"),
    ],
)
def test_an_answer_that_is_not_one_option_is_never_guessed(read, options, answer, expected):
    assert reply(read({"question": "q", "choices": options, "answer": answer})) == [expected]


def test_letters_in_columns_outrank_options_that_are_letters(read):
    assert reply(read({"question": "q", "A": "B", "B": "A", "answer": "A"})) == ["A"]


def test_a_worked_response_to_options_is_taught_as_it_is(read):
    found = read({"question": "Which?", "choices": ANIMALS, "response": "It barks, so B."})
    assert spoken(found) == [[("user", LETTERED), ("assistant", "It barks, so B.")]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("wrong", [3, -1])
def test_an_index_out_of_range_fails_the_shard_and_its_way_out_works(read, name, wrong):
    rows = [{"question": "Which?", "choices": ANIMALS, "answer": n} for n in (1, wrong)]
    with pytest.raises(ShardError, match=rf"^{name}, row 1: its answer is {wrong}") as error:
        read(*rows, name=name)
    template = str(error.value).partition("reply_template='")[2].rstrip("'.")
    found = read(rows[0], name=name, reply_template=template)
    assert spoken(found) == [[("user", LETTERED), ("assistant", "A")]]


@pytest.mark.parametrize("names", [["A", "B", "C"], ["1", "2", "3"], ANIMALS, ["x", "y", "z"]])
def test_a_class_label_picks_its_option(tmp_path, names):
    data = Dataset.from_list([{"question": "Which?", "choices": ANIMALS, "answer": 1}])
    data.cast_column("answer", ClassLabel(names=names)).to_parquet(tmp_path / "a.parquet")
    assert reply(results(tmp_path)) == ["B"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("field", ["answer", "answers"])
@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (["owl", "cat", "cat"], "cat"),
        (["owl", "cat"], "owl"),
        ([2, 3, 3], "3"),
        ([{"answer": text, "answer_id": 1} for text in ("owl", "cat", "cat")], "cat"),
        ({"text": ["owl"], "answer_start": [4]}, "owl"),
        ([10, 20, 30, 40], "invalid_text"),
        ([], "empty_text"),
    ],
    ids=str,
)
def test_the_commonest_answer_is_taught_and_a_box_is_no_vote(read, name, field, listed, expected):
    assert reply(read({"question": "q", field: listed}, name=name)) == [expected]


def test_the_list_stays_as_metadata(read):
    (found,) = read({"question": "q", "answers": ["a", "b"]})
    assert found.conversation.metadata == {"answers": ["a", "b"]}


def test_lists_that_pandas_and_numpy_print_in_csv_are_lists(tmp_path):
    answers = ["it's", "cat", "cat"]
    cells = [answers, pd.Series(answers).to_numpy(), [{"answer": "cat"}]]
    pd.DataFrame({"question": "q", "answer": cells}).to_csv(tmp_path / "a.csv", index=False)
    assert reply(results(tmp_path)) == ["cat", "cat", "invalid_text"]


def test_text_in_a_format_with_lists_stays_text(read):
    assert reply(read({"question": "q", "answer": "[1, 2, 3, 4]"})) == ["[1, 2, 3, 4]"]


def test_a_field_of_answers_under_another_name_is_a_vote(read):
    row = {"question": "q", "direct_answers": "['owl', 'cat', 'cat']"}
    assert reply(read(row, columns={"completion": "direct_answers"})) == ["cat"]
