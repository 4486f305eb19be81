"""LLaMA-Factory's `dataset_info.json`."""

import json

import pytest

from mm_assets.errors import ShardError
from mm_assets_tests.kit.validation import spoken

PLAIN = [("user", 0, "q"), ("assistant", "a")]


@pytest.fixture
def described(read, tmp_path):
    def validated(entry, *rows, **settings):
        info = {"mine": {"file_name": "a.json", **entry}}
        (tmp_path / "dataset_info.json").write_text(json.dumps(info))
        return spoken(read(*rows, name="a.json", **settings))

    return validated


def test_its_columns_name_the_fields_and_the_setting_outranks_them(described):
    columns = {"prompt": "task", "query": "question", "response": "gold", "images": "scans"}
    row = {"task": "t", "question": "q", "gold": "a", "silver": "b", "scans": ["1.png"]}
    assert described({"columns": columns}, row) == [[("user", 0, "t\nq"), ("assistant", "a")]]
    found = described({"columns": columns}, row, columns={"completion": "silver"})
    assert found[0][1] == ("assistant", "b")


def test_its_tags_name_keys_and_roles_and_its_kto_tag_marks_bad_replies(described):
    entry = {
        "formatting": "sharegpt",
        "columns": {"messages": "chat", "kto_tag": "good"},
        "tags": {"role_tag": "who", "content_tag": "says", "user_tag": "P", "assistant_tag": "D"},
    }
    chat = [{"who": "P", "says": "q"}, {"who": "D", "says": "a"}]
    rows = [{"chat": chat, "image": "1.png", "good": good} for good in (True, False)]
    assert described(entry, *rows) == [PLAIN, "nothing_to_learn"]


def test_an_entry_that_cannot_be_followed_fails_the_shard(described):
    with pytest.raises(ShardError, match=r"dataset_info\.json whose columns has \{'weight'"):
        described({"columns": {"weight": "w"}}, {"instruction": "q", "output": "a"})
