"""Advice is followed to the letter, and has to work."""

import ast
import re
from pathlib import Path

import pytest

import mm_assets
from mm_assets.errors import SourceError, StoreError
from mm_assets.settings.advice import IN_DAGSTER, IN_PYTHON
from mm_assets.store.records import Damaged
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import MODELS, Chats, said
from mm_assets_tests.kit.pages import Browser, having, words

SMOLVLM = MODELS.parents[1] / "format-2/models/smolvlm"
FOLLOWED = {
    "lower max_pixels": {"max_pixels": 64 * 64, "min_pixels": 32 * 32},
    "set image_splitting=false": {"image_splitting": False},
}


def overflow(chats, **settings):
    """The advice, and the tokens that the row needs at the least."""
    with pytest.raises(SourceError, match=r"^context_overflow rejects 1 of 1 row") as raised:
        chats.build(max_sequence_length=2, **settings)
    advice, detail, _ = str(raised.value).splitlines()
    return advice, int(re.search(r"at least (\d+)", detail)[1])


@pytest.mark.parametrize(
    ("model", "smaller"),
    [
        (MODELS / "qwen3_vl", "lower max_pixels"),
        (MODELS / "idefics3", "set image_splitting=false"),
        (MODELS / "uniar", None),
        (SMOLVLM, "set image_splitting=false"),
        pytest.param(SMOLVLM.with_name("llava"), None, marks=pytest.mark.slow),
        pytest.param("qwen2_vl", "lower max_pixels", marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_row_that_is_too_long_gets_advice_that_the_model_takes(tmp_path, tiny, model, smaller):
    chats = Chats(tmp_path, model if isinstance(model, Path) else tiny(model))
    chats.write("a.jsonl", [said("<image>What?", "This.", image="3.png")])

    advice, tokens = overflow(chats)

    assert "Raise max_sequence_length" in advice
    assert re.findall(r"you can also (.*)\.", advice) == ([smaller] if smaller else [])
    if smaller:
        advice, fewer = overflow(chats, **FOLLOWED[smaller])
        assert fewer < tokens
        assert "image_splitting" not in advice


def test_a_limit_is_not_to_be_raised_past_the_models_context(tmp_path):
    chats = Chats(tmp_path, MODELS / "idefics3").write("a.jsonl", [said("What? " * 2048, "This.")])
    with pytest.raises(SourceError, match="Shorten those rows, or choose a model"):
        chats.build()


def test_the_page_of_a_row_that_is_over_the_users_own_limit_names_that_limit(tmp_path):
    rows = [said("What?", "This."), said("What? " * 200, "This.")]
    chats = Chats(tmp_path).write("a.jsonl", rows)
    chats.build(max_sequence_length=150)
    browser = Browser(chats)

    (entry,) = having(browser.get(f"/{current_id(Store(chats.store))}/rejects"), "entry")

    assert "Raise max_sequence_length" in words(browser.get(entry.find(".//a").get("href")))


MESSAGE = (
    'Check --source. Run "mm-assets build", or run "mm-assets gc --apply"; "mm-assets build" '
    "repairs it. Set drop_duplicates=true and split_unit=group. Raise --memory-limit in a--model."
)


def test_advice_is_reworded_for_python_and_for_dagster():
    assert IN_PYTHON.reword(MESSAGE, "my cache") == (
        "Check the argument source. Call build(), or run \"mm-assets gc --apply --store 'my "
        "cache'\"; a build repairs it. Set drop_duplicates=True and split_unit='group'. Raise "
        "--memory-limit in a--model."
    )
    assert IN_DAGSTER.reword(MESSAGE, "cache") == (
        'Check the setting source. Materialize cache_release, or run "mm-assets gc --apply --store '
        'cache"; a build repairs it. Set "drop_duplicates: true" and "split_unit: group". Raise '
        "--memory-limit in a--model."
    )
    users = "Setting where (source=web AND precision=high) cannot be used."
    assert IN_PYTHON.reword(users, "cache") == users
    with (
        pytest.raises(StoreError, match=r"^a.json is missing. Call build\(\) again"),
        IN_PYTHON.rewording("cache"),
    ):
        raise Damaged("a.json", "is missing")


def test_pythons_build_gives_advice_that_python_can_follow(tmp_path, capsys):
    chats = Chats(tmp_path).write("a.jsonl", [said("What?", "This.")] * 2)
    settings = {"model": chats.model, "store": chats.store, "until": "tokenized_rows"}
    with pytest.raises(SourceError, match=r"does not exist\. Check the argument source\.$"):
        mm_assets.build(tmp_path / "nowhere", **settings)

    mm_assets.build(chats.source, **settings)

    assert f'"mm-assets report --store {chats.store}" shows' in capsys.readouterr().out


def strings(node):
    """All but docstrings. An f-string is one, with a letter for each of its values."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "x" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings(child)


def test_no_message_that_a_build_or_an_audit_can_give_keeps_a_flag_of_ours():
    package = Path(mm_assets.__file__).parent
    folders = "chat checkpoints encoders io lineage/audit pipeline sources store"
    files = [path for name in folders.split() for path in (package / name).rglob("*.py")]
    flags = set()
    for path in [*files, package / "lineage/checks.py", package / "errors.py"]:
        for message in strings(ast.parse(path.read_text())):
            text = re.sub(r'"mm-assets [^"]*"', "", IN_DAGSTER.reword(message, None))
            flags.update(re.findall(r"(?<!\S)--[a-z][a-z-]+", text))
    # Of Dask and of tar, and the one that becomes --teacher-model or --reference-model.
    assert flags == {"--memory-limit", "--resources", "--sort", "--x-model"}
