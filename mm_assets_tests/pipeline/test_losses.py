import pytest

from mm_assets import open_cache
from mm_assets.errors import SourceError
from mm_assets_tests.kit.chats import Chats, said


@pytest.fixture
def chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Chats(tmp_path)


def rows(good, bad=0, start=0):
    return [said(f"Is it {start + n}?", "Yes." * (n < good)) for n in range(good + bad)]


@pytest.mark.parametrize(("good", "bad"), [(10, 10), (1, 18)])
def test_a_config_may_lose_half_of_its_rows_and_a_tiny_one_more(chats, good, bad):
    assert chats.write("a.jsonl", rows(good, bad)).build()["rows"] == good


def test_a_config_that_loses_over_half_is_not_published_unless_that_is_allowed(chats):
    chats.write("fine/a.jsonl", rows(100, start=100))
    first = chats.write("broken/a.jsonl", rows(20)).build()["release"]
    chats.write("broken/a.jsonl", rows(9, 11))
    with pytest.raises(SourceError, match=r"broken loses 55.0% of its 20 rows \(11 empty_text\)"):
        chats.build()
    assert open_cache(chats.store).release == first
    assert chats.build(max_reject_fraction=0.55)["rows"] == 109


def test_the_rows_of_a_skipped_file_count_as_lost(chats):
    chats.write("a.jsonl", rows(1)).write("b.json", [{"ask": n, "say": n} for n in range(39)])
    with pytest.raises(SourceError, match=r"loses 97.5% of its 40 rows \(39 in b.json, which"):
        chats.build()


@pytest.mark.parametrize(
    ("shard", "becomes", "data"),
    [
        ("b.jsonl", "b.jsonl", b""),
        ("b.json", "b.json", b"[]"),
        ("b.json", "b.json", b""),
        ("b.json", "b.json", b'[{"ask": 1}]'),
        ("b.jsonl", "b.jsonl.7z", b"7z"),
    ],
)
def test_a_released_shard_that_gives_no_row_stops_the_release(chats, shard, becomes, data):
    chats.write("a.jsonl", rows(30)).write(shard, rows(3, start=30)).build()
    (chats.source / shard).unlink()
    (chats.source / becomes).write_bytes(data)
    with pytest.raises(SourceError, match=f"{becomes} has 3 rows in the current release, but"):
        chats.build()
    (chats.source / becomes).unlink()
    assert chats.build()["shards_removed"] == 1
