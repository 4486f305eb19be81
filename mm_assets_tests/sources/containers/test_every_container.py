import gzip
import itertools
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_assets.errors import ShardError
from mm_assets_tests.kit.corpus import png, questions, write_rows
from mm_assets_tests.kit.validation import answered, open_source, partitions, results, spoken

TEXT = ["jsonl", "json", "csv", "tsv"]
KINDS = ["parquet", "arrow", "feather", "tar", "tar.gz", *TEXT, *(f"{kind}.gz" for kind in TEXT)]
AWKWARD = 'a "b", c;\td\\ é 猫 😀 \u2028\n[{'

texts = st.text(st.sampled_from(AWKWARD), max_size=12)


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_reads_the_same_from_any_container(tmp_path, kind):
    (tmp_path / "p.png").write_bytes(png(size=(5, 7)))
    asked = [{"type": "image"}, {"type": "text", "text": AWKWARD}]
    told = [{"type": "text", "text": "007"}]
    messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": told}]
    row = {"messages": messages, "images": ["p.png"], "id": "x1"}
    (found,) = results(write_rows(tmp_path / f"a.{kind}", [row]))
    assert spoken([found]) == [[("user", 0, AWKWARD), ("assistant", "007")]]
    assert [(image.width, image.height) for image in found.conversation.media] == [(5, 7)]
    assert found.conversation.metadata == {"id": "x1"}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6)
@given(st.lists(texts, min_size=1, max_size=5), st.integers(17, 60), st.data())
def test_rows_read_from_their_mark_are_the_rows_that_were_written(kind, some, count, data):
    padding = "x" * data.draw(st.sampled_from([1, 3000]))
    asked = [f"{n}{some[n % len(some)]}{padding}" for n in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        path = write_rows(Path(folder, f"a.{kind}"), [{"query": a, "answer": "a"} for a in asked])
        if kind in TEXT:
            encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
            newline = data.draw(st.sampled_from(["\n", "\r\n", "\r"]))
            path.write_text(path.read_text("utf-8"), encoding, newline=newline)
        source = open_source(path)
        facts = source.inspect(path.name)
        for only in ([count - 1], [16], data.draw(st.sets(st.integers(0, count - 1), max_size=3))):
            rows = source.rows(facts, None, only)
            found = [(row.number, *row.conversation().messages[0].parts) for row in rows]
            assert found == [(number, asked[number]) for number in sorted(only)]


@settings(max_examples=40)
@given(st.sampled_from(KINDS), st.integers(1, 90), st.integers(1, 20), st.booleans())
def test_partitions_hold_every_row_once_and_in_order(kind, count, size, all_alike):
    rows = questions(1) * count if all_alike else questions(count)
    with tempfile.TemporaryDirectory() as folder:
        path = write_rows(Path(folder, f"a.{kind}"), rows)
        cut = partitions(open_source(path, partition_rows=size))
        found = results(path, partition_rows=size)
    ends = list(itertools.accumulate(facts.rows for facts in cut))
    assert [facts.first_row for facts in cut] == [0, *ends[:-1]]
    assert all(0 < facts.rows <= 4 * size + 1 for facts in cut)
    assert [row.row for row in found] == list(range(count))
    assert spoken(found) == (answered(1) * count if all_alike else answered(count))


@pytest.mark.parametrize("count", [20, 300])
@pytest.mark.parametrize("kind", ["json", "arrow", "tar", "jsonl.gz", "csv.gz", "json.gz"])
def test_a_truncated_shard_fails_by_name_and_is_no_stray(tmp_path, kind, count):
    noise = random.Random(0)
    rows = [row | {"notes": noise.randbytes(3000).hex()} for row in questions(count)]
    write_rows(tmp_path / "sound.jsonl", questions(1))
    path = write_rows(tmp_path / f"a.{kind}", rows)
    path.write_bytes(path.read_bytes()[:-15_001])
    with pytest.raises(ShardError, match=rf"^a\.{kind} .*(damaged|stops being).* copy it again\.$"):
        results(tmp_path)


def test_utf16_that_ends_within_a_character_fails_by_name(tmp_path):
    write_rows(tmp_path / "sound.jsonl", questions(1))
    path = write_rows(tmp_path / "a.csv", questions(5))
    path.write_bytes(path.read_text().encode("utf-16")[:-1])
    with pytest.raises(ShardError, match=r"^a\.csv is damaged text\. Save it again as UTF-8"):
        results(tmp_path)


def test_gzip_files_that_were_joined_read_as_one(tmp_path):
    lines = write_rows(tmp_path / "a.jsonl", questions(4)).read_bytes().splitlines(keepends=True)
    (tmp_path / "b.jsonl.gz").write_bytes(b"".join(map(gzip.compress, lines)))
    assert spoken(results(tmp_path / "b.jsonl.gz")) == answered(4)
