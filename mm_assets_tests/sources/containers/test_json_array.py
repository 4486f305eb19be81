import io
import json
import random
import tracemalloc
from unittest.mock import patch

import pytest

from mm_assets.errors import ShardError
from mm_assets.sources.containers import json_array
from mm_assets.sources.containers.base import Number, Unreadable
from mm_assets_tests.kit.corpus import questions, write_rows
from mm_assets_tests.kit.validation import answered, open_source, results, spoken

PIECES = ["\\", '"', "u", "NaN", "Infinity", "]", "}", ",", "é", "😀", "\ud83d", "\n", "\0", "a"]
SCALARS = [None, True, False, 0, -7, 10**30, 1.5, -0.0, 1e-300, *map(float, ["nan", "inf", "-inf"])]


def any_value(chance, kind, depth=0):
    def inner():
        kinds = ["scalar", "text", *(["list", "object"] if depth < 3 else [])]
        return any_value(chance, chance.choice(kinds), depth + 1)

    if kind == "list":
        return [inner() for _ in range(chance.randrange(4))]
    if kind == "object":
        return {any_value(chance, "text"): inner() for _ in range(chance.randrange(4))}
    text = "".join(chance.choices(PIECES, k=chance.randrange(13)))
    return text if kind == "text" else chance.choice(SCALARS)


def any_array(chance):
    kinds = chance.choices(
        ["object", "list", "text", "scalar"], [3, 1, 1, 1], k=chance.randrange(6)
    )
    return [any_value(chance, kind) for kind in kinds]


def records(data, chunk, mark=None):
    """A small `chunk` puts a boundary within every kind of token."""
    with patch.object(json_array, "_CHUNK", chunk):
        container = json_array.JsonArray(io.BufferedReader(io.BytesIO(data)))
        return list(container.records(None, mark, ()))


def objects(found):
    return [None if record.fault else record.fields for record in found]


def by_json(text):
    """Numbers as typed, NaN as None, and None for an element that is no object."""
    loaded = json.loads(
        text,
        parse_int=Number,
        parse_float=Number,
        parse_constant={"Infinity": "Infinity", "-Infinity": "-Infinity"}.get,
    )
    return [one if isinstance(one, dict) else None for one in loaded]


def test_an_array_reads_as_json_loads_reads_it_from_any_mark():
    for chance in map(random.Random, range(150)):
        elements, chunk = any_array(chance) * chance.choice([1, 9]), chance.randint(1, 40)
        text = json.dumps(elements, indent=chance.choice([None, 0, "\t"]))
        found, expected = records(text.encode(), chunk), by_json(text)
        assert objects(found) == expected
        for record in (record for record in found[1:] if record.mark):
            assert objects(records(text.encode(), chunk, record.mark)) == expected[record.number :]


def test_an_array_that_is_cut_short_anywhere_is_refused():
    for chance in map(random.Random, range(60)):
        text = json.dumps(any_array(chance))
        with pytest.raises(Unreadable, match="stops being a JSON array"):
            records(text[: chance.randrange(1, len(text))].encode(), 7)


@pytest.mark.parametrize(
    ("spoil", "row"),
    [
        (lambda text: text.replace("}]", "},]"), 3),
        (lambda text: text.replace('1."},', '1."}'), 1),
        (lambda text: text + text, 3),
    ],
    ids=["trailing comma", "missing comma", "two arrays"],
)
def test_broken_json_fails_the_shard_at_its_row(tmp_path, spoil, row):
    (tmp_path / "a.json").write_text(spoil(json.dumps(questions(3))))
    with pytest.raises(ShardError, match=rf"^a\.json stops being a JSON array at row {row} "):
        results(tmp_path)


def test_a_bad_element_or_byte_rejects_its_row_alone(tmp_path):
    text = json.dumps([*questions(2), None, {"question": "café", "answer": 1}], ensure_ascii=False)
    (tmp_path / "a.json").write_bytes(text.encode("cp1252"))
    found = results(tmp_path)
    assert spoken(found) == [*answered(2), "broken_line", "invalid_text"]
    assert found[2].detail == "row 2 is a JSON null, not an object"


def test_json_lines_may_be_named_json(tmp_path):
    write_rows(tmp_path / "a.jsonl", questions(40)).rename(tmp_path / "a.json")
    assert spoken(results(tmp_path, partition_rows=8)) == answered(40)


def test_an_array_on_one_line_streams_in_a_fraction_of_its_size(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps([row | {"notes": "x" * 40_000} for row in questions(500)]))
    tracemalloc.start()
    try:
        source = open_source(path)
        assert sum(1 for _ in source.rows(source.inspect("a.json"), None)) == 500
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()
