import pytest

from mm_assets.errors import ShardError, SourceError
from mm_assets_tests.kit.corpus import questions, write_rows
from mm_assets_tests.kit.validation import answered, results, spoken

CLEAN = "question,answer\nQuestion 0?,Answer 0.\nQuestion 1?,Answer 1.\n"
FORMS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "spaces after commas": CLEAN.replace(",", ", ").replace("Answer 1.", '"Answer 1."'),
    "empty rows": "\n,\n" + CLEAN.replace("\n", "\n,\n\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "index column": ",question,answer\n0,Question 0?,Answer 0.\n1,Question 1?,Answer 1.",
    "capitals": CLEAN.replace("question,answer", '"Question","ANSWER "'),
    "title": f"Our questions,\n# Exported: 2024-05-01\n\n{CLEAN}",
    "excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
}


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    return results(tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_gives_the_clean_rows(tmp_path, form):
    assert spoken(read(tmp_path, FORMS[form])) == answered(2)


def test_a_cell_is_its_text_as_typed_and_nan_is_null(tmp_path):
    cells = [" indented", "007", "1.50", "None", "NA"]
    found = read(tmp_path, "query,answer\n" + "".join(f"q,{c}\n" for c in [*cells, "NaN", "nan"]))
    expected = [[("user", "q"), ("assistant", cell)] for cell in cells]
    assert spoken(found) == [*expected, "empty_text", "empty_text"]


def test_a_bad_line_is_a_reject_with_its_line_number(tmp_path):
    lines = 'query,answer\n"two\nlines",a\nq,red, green\n"q"x,a\ncafé,a\nq\nq,a\n'
    found = read(tmp_path, lines, "cp1252")
    assert spoken(found)[1:5] == ["broken_line", "broken_line", "invalid_text", "empty_text"]
    assert found[1].detail == "line 4 has 3 cells, and the header has 2"
    assert found[2].detail.startswith("line 5 is not CSV")
    assert spoken(found)[5:] == [[("user", "q"), ("assistant", "a")]]


def test_an_open_quote_fails_the_shard_rather_than_swallow_rows(tmp_path):
    with pytest.raises(ShardError, match=r"^a\.csv has a quote in line 4 that is not closed"):
        read(tmp_path, f'{CLEAN}q,"a\nq,a\n')


def test_a_table_with_no_readable_row_is_not_told_about_json(tmp_path):
    with pytest.raises(SourceError, match=r"line 2 has 3 cells.* CSV has a header"):
        read(tmp_path, "query,answer\nq,a,b\n")


def test_one_column_is_enough_for_messages(tmp_path):
    messages = [{"from": "human", "value": "Question 0?"}, {"from": "gpt", "value": "Answer 0."}]
    assert spoken(results(write_rows(tmp_path / "a.csv", [{"messages": messages}]))) == answered(1)


def test_a_prompt_may_spell_messages_only_where_the_format_has_no_lists(tmp_path):
    row = {
        "prompt": [{"role": "user", "content": "Question 0?"}],
        "completion": [{"role": "assistant", "content": "Answer 0."}],
    }
    assert spoken(results(write_rows(tmp_path / "a.csv", [row]))) == answered(1)
    for name, text in [
        ("a.csv", '[{"from": "Oslo", "to": "Rome"}]'),
        ("a.jsonl", '[{"role": "user", "content": "Hello"}]'),
    ]:
        found = results(write_rows(tmp_path / name, [questions(1)[0] | {"answer": text}]))
        assert spoken(found) == [[("user", "Question 0?"), ("assistant", text)]]


@pytest.mark.parametrize("delimiter", "\t,;")
def test_stray_quotes_that_merge_rows_are_a_reject(tmp_path, delimiter):
    lines = 'query|answer\n"Open|a1\nq2|a2\nq3 5"|a3\n"two\nlines"|a\n'
    found = read(tmp_path, lines.replace("|", delimiter))
    assert spoken(found) == ["broken_line", [("user", "two\nlines"), ("assistant", "a")]]
    assert found[0].detail.startswith("line 2 has a quote that joins 3 lines")


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        ("csv", "Good morning.\nYes, it is."),
        ("csv", 'Call\nf("a",b)'),
        ("csv", "name,age\nAda,36"),
        ("tsv", "def one():\n\treturn 1"),
    ],
)
def test_a_cell_of_several_lines_that_a_program_quoted_is_kept(tmp_path, kind, answer):
    found = results(write_rows(tmp_path / f"a.{kind}", [{"query": "q", "answer": answer}]))
    assert spoken(found) == [[("user", "q"), ("assistant", answer)]]


def test_a_name_that_the_header_has_twice_rejects_the_rows_in_which_it_differs(tmp_path):
    found = read(tmp_path, "id,query,answer,id\n1,q,a,1\n1,q,a,2\n")
    assert spoken(found) == [[("user", "q"), ("assistant", "a")], "broken_line"]
    assert found[1].detail.startswith("line 3 has the key 'id' 2 times")


def test_every_line_ending_within_quotes_is_a_line_feed(tmp_path):
    found = read(tmp_path, 'query,answer\r\nq,"a\r\nb\rc\nd"\r\n')
    assert spoken(found) == [[("user", "q"), ("assistant", "a\nb\nc\nd")]]
