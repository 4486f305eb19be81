import pytest

from mm_assets.errors import SettingsError
from mm_assets_tests.kit.chats import Chats

ROW = {"question": "What is 2 + 2?", "answer": "4", "solution": "Two and two make 4."}


def test_a_misspelt_column_is_refused_though_the_row_has_a_usual_name_too(tmp_path, standin):
    chats = Chats(tmp_path, standin).write("a.jsonl", [ROW])
    with pytest.raises(SettingsError, match=r"'solutoin', which no row has.*is 'solution'"):
        chats.build(columns={"completion": "solutoin"})


def test_a_column_may_be_in_a_later_file_alone_even_in_a_trial(tmp_path, standin):
    chats = Chats(tmp_path, standin).write("a.jsonl", [{"question": "And 1 + 1?", "answer": "2"}])
    chats.write("b.jsonl", [ROW])
    columns = {"completion": "Solution"}
    assert chats.build(columns=columns, max_source_shards=1)["rows"] == 1
    replies = [item["messages"][1]["content"][0]["text"] for item in chats.cache(columns=columns)]
    assert replies == ["2", "Two and two make 4."]
