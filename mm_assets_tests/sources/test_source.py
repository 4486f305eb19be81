import hashlib
import os
import subprocess
import sys
import time

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_assets.errors import SettingsError, ShardError, SourceError
from mm_assets.io.digests import Memo
from mm_assets.io.local import LocalFolder
from mm_assets.settings import Settings
from mm_assets.sources.containers import json_text
from mm_assets.sources.layouts import chat
from mm_assets.sources.source import Source
from mm_assets_tests.kit.corpus import (
    QUESTION,
    questions,
    write_lines,
    write_rows,
    write_shard,
    zebra_row,
)
from mm_assets_tests.kit.validation import open_source, partitions

ROWS = [zebra_row(seed) for seed in range(10)]


def listed(source):
    return [(shard.config, shard.path) for shard in source.shards()]


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def noise_rows(count, size):
    noise = np.random.default_rng(0)
    return [zebra_row(problem=0, reasoning=[noise.bytes(size)]) for _ in range(count)]


@pytest.fixture
def reads(monkeypatch):
    """The length of every read of a local file."""
    lengths, read = [], LocalFolder.read

    def counted(folder, path, start, end):
        lengths.append(end - start)
        return read(folder, path, start, end)

    monkeypatch.setattr(LocalFolder, "read", counted)
    return lengths


def test_shards_are_sorted_and_leave_out_hidden_files_the_store_and_the_overlay(tmp_path):
    touch(tmp_path, "z.jsonl", "B & C/deep/1.PARQUET", "A/2.parquet", "A/1.parquet", "README.md")
    touch(tmp_path, ".cache/1.parquet", "A/._1.parquet", "out/1.parquet", "A/more/data/1.parquet")
    (tmp_path / "A" / "loop").symlink_to(tmp_path)
    source = open_source(
        tmp_path, store=str(tmp_path / "out"), overlay=f"{tmp_path}/A/more/", max_source_shards=1
    )
    assert listed(source) == [
        ("A", "A/1.parquet"),
        ("A", "A/2.parquet"),
        ("B & C", "B & C/deep/1.PARQUET"),
        ("default", "z.jsonl"),
    ]
    assert source.pinned() == {}


def test_a_single_file_is_a_source(tmp_path):
    touch(tmp_path, "other.parquet")
    source = open_source(f"file://{write_shard(tmp_path / 'a.parquet', ROWS)}")
    assert listed(source) == [("default", "a.parquet")]
    assert source.inspect("a.parquet").rows == 10


def test_include_picks_configs_and_lists_them_when_it_picks_none(tmp_path):
    touch(tmp_path, "2D - Jigsaw/1.parquet", "3D [v2]/1.parquet", "Chess/1.parquet")
    picked = listed(open_source(tmp_path, include=["2D*", "3D [v2]"]))
    assert [config for config, _ in picked] == ["2D - Jigsaw", "3D [v2]"]
    with pytest.raises(SourceError, match=r"picks no config.*'Chess'"):
        open_source(tmp_path, include=["chess"]).shards()


@pytest.mark.parametrize(
    ("files", "named", "message"),
    [
        ([], "absent", "does not exist"),
        (["a.csv"], ".", "holds no shard"),
        (["a.csv"], "a.csv", "holds no shard"),
        (["blobs/1", "snapshots/abc/1.parquet"], ".", "Name one folder in .*snapshots"),
    ],
)
def test_an_unusable_source_says_why(tmp_path, files, named, message):
    touch(tmp_path, *files)
    with pytest.raises(SourceError, match=message):
        open_source(tmp_path / named).shards()


def test_an_unset_source_is_a_wrong_call():
    with pytest.raises(SettingsError, match="--source"):
        Source(Settings(), Memo(None))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "truncated"),
    ],
)
def test_a_file_that_is_not_whole_fails_by_name(tmp_path, spoil, message):
    shard = write_shard(tmp_path / "A" / "1.parquet", ROWS)
    shard.write_bytes(spoil(shard.read_bytes()))
    with pytest.raises(ShardError, match=rf"^A/1\.parquet is .*{message}"):
        open_source(tmp_path).inspect("A/1.parquet")


def test_a_broken_link_is_listed_and_fails_by_name(tmp_path):
    (tmp_path / "1.parquet").symlink_to(tmp_path / "gone")
    assert listed(open_source(tmp_path)) == [("default", "1.parquet")]
    with pytest.raises(ShardError, match="broken link"):
        open_source(tmp_path).inspect("1.parquet")


def test_a_damaged_page_fails_the_shard_while_it_streams(tmp_path):
    shard = write_shard(tmp_path / "1.parquet", ROWS)
    shard.write_bytes(b"PAR1" + bytes(100) + shard.read_bytes()[104:])
    source = open_source(tmp_path)
    facts = source.inspect("1.parquet")
    with pytest.raises(ShardError, match=r"^1\.parquet is .*damaged"):
        list(source.rows(facts, None))


def test_a_known_shard_is_not_read_again_and_a_touched_one_keeps_its_facts(tmp_path, reads):
    shard = write_shard(tmp_path / "source" / "1.parquet", noise_rows(10, 50_000))
    write_lines(tmp_path / "source" / "2.jsonl", ROWS)

    def inspect():
        source = open_source(tmp_path / "source", tmp_path / "memo")
        return [source.inspect(shard.path) for shard in source.shards()]

    facts = inspect()
    assert facts[0].sha256 == hashlib.sha256(shard.read_bytes()).hexdigest()
    reads.clear()
    assert inspect() == facts
    assert reads == []
    shard.touch()
    assert inspect() == facts
    # Arrow's read of the footer, which tells the layout, and one pass for the digest.
    assert reads == [2**16, facts[0].size]


@pytest.mark.parametrize("name", ["zebra.parquet", "chats.jsonl"])
def test_keys_without_reading_are_unknown_until_the_shard_has_been_read(tmp_path, reads, name):
    write_shard(tmp_path / "source" / "zebra.parquet", ROWS)
    write_rows(tmp_path / "source" / "chats.jsonl", questions(100))

    def keys(**options):
        source = open_source(tmp_path / "source", tmp_path / "memo", partition_rows=10)
        return source.partition_keys(name, **options)

    assert (keys(read=False), reads) == (None, [])
    known = keys()
    assert known[:2] == ([name] if name == "zebra.parquet" else [name, f"{name}#1"])
    reads.clear()
    assert (keys(read=False), reads) == (known, [])


def test_a_shard_that_was_out_of_reach_when_cut_is_not_built_from_its_first_partition(tmp_path):
    shard = write_rows(tmp_path / "source" / "a.jsonl", questions(100))
    source = open_source(shard.parent, partition_rows=10)
    away = shard.rename(tmp_path / "away")
    assert source.partition_keys("a.jsonl") == ["a.jsonl"]
    away.rename(shard)
    with pytest.raises(ShardError, match=r"^a\.jsonl is missing"):
        source.inspect("a.jsonl")
    assert sum(facts.rows for facts in partitions(source)) == 100


@pytest.mark.parametrize("row", [3, 150])
@pytest.mark.parametrize(("module", "step"), [(json_text, "parse_object"), (chat, "place")])
@pytest.mark.parametrize("crash", [MemoryError, ZeroDivisionError])
def test_a_crash_while_a_shard_is_scanned_names_it_and_the_row(
    tmp_path, monkeypatch, crash, module, step, row
):
    sound = getattr(module, step)

    def failing(*arguments):
        if f"Question {row}?" in repr(arguments):
            raise crash
        return sound(*arguments)

    write_rows(tmp_path / "A" / "a.jsonl", [{**one, "images": []} for one in questions(200)])
    monkeypatch.setattr(module, step, failing)
    seen = ShardError if crash is MemoryError else crash
    with pytest.raises(seen, match=rf"[Aa]t A/a\.jsonl, row {row}\."):
        open_source(tmp_path).inspect("A/a.jsonl")


def test_looking_at_a_known_shard_imports_no_reader(tmp_path):
    write_shard(tmp_path / "source" / "1.parquet", ROWS)
    open_source(tmp_path / "source", tmp_path / "memo").inspect("1.parquet")
    script = """if True:
        import pathlib, sys
        from mm_assets.sources.source import Source
        from mm_assets.sources.validation import Settings
        from mm_assets.io.digests import Memo
        source = Source(Settings(source=sys.argv[1]), Memo(pathlib.Path(sys.argv[2])))
        print(source.inspect("1.parquet").rows)
        print(*{"pyarrow", "PIL", "numpy", "fsspec", "huggingface_hub"} & set(sys.modules))
    """
    command = [sys.executable, "-c", script, tmp_path / "source", tmp_path / "memo"]
    printed = subprocess.check_output(command, text=True)
    assert printed.split() == ["10"]


@pytest.mark.parametrize("only", [[], [0], [9, 2, 3, 2], range(10)])
@pytest.mark.parametrize("name", ["1.parquet", "1.jsonl"])
def test_only_the_wanted_rows_come(tmp_path, name, only):
    if name.endswith("jsonl"):
        write_lines(tmp_path / name, ROWS)
    else:
        write_shard(tmp_path / name, ROWS, row_group_size=3)
    source = open_source(tmp_path)
    rows = list(source.rows(source.inspect(name), None, only))
    assert [(row.number, row.image_bytes("reasoning_image_1")) for row in rows] == [
        (number, ROWS[number]["reasoning_image_1"]["bytes"]) for number in sorted(set(only))
    ]
    assert all(row.image_bytes("reasoning_image_2") is None for row in rows)


def test_row_groups_that_are_not_wanted_are_not_read(tmp_path, reads):
    write_shard(tmp_path / "source" / "1.parquet", noise_rows(40, 50_000), row_group_size=4)
    source = open_source(tmp_path / "source", tmp_path / "memo")
    facts = source.inspect("1.parquet")
    reads.clear()
    assert [row.number for row in source.rows(facts, None, [21])] == [21]
    assert sum(reads) < facts.size / 5


def test_one_huge_row_group_streams_in_a_fraction_of_its_size(tmp_path, reads):
    shard = write_shard(tmp_path / "1.parquet", noise_rows(1000, 30_000))
    pq.write_table(pq.read_table(shard), shard, write_batch_size=16)
    source = open_source(tmp_path)
    facts = source.inspect("1.parquet")
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in source.rows(facts, None)]
    assert len(held) == 1000
    assert max(held) + max(reads) < facts.size / 3


def test_a_shard_replaced_after_inspection_gives_no_row(tmp_path):
    shard = write_shard(tmp_path / "source" / "1.parquet", ROWS)
    source = open_source(tmp_path / "source", tmp_path / "memo")
    facts, status = source.inspect("1.parquet"), shard.stat()
    shard.write_bytes(shard.read_bytes().replace(b"figure", b"FIGURE"))
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ShardError, match="changed during the build"):
        next(source.rows(facts, None))


@pytest.mark.parametrize("only", [None, [0]])
@pytest.mark.parametrize("change", ["rewrite", "remove"])
def test_a_shard_that_changes_in_mid_stream_is_caught_before_a_new_row(tmp_path, only, change):
    shard = write_shard(tmp_path / "1.parquet", ROWS, row_group_size=1)
    source = open_source(tmp_path)
    rows = source.rows(source.inspect("1.parquet"), None, only)
    next(rows)
    if change == "remove":
        shard.unlink()
    else:
        write_shard(shard, [row | {QUESTION: row[QUESTION].upper()} for row in ROWS], 1)
    with pytest.raises(ShardError, match=r"^1\.parquet changed during the build"):
        next(rows)


@pytest.mark.parametrize("modified", [0, 2**32])
def test_a_copy_counts_as_a_change_now_whatever_time_it_keeps(tmp_path, modified):
    shard = write_shard(tmp_path / "1.parquet", ROWS)
    os.utime(shard, (modified, modified))
    assert shard.stat().st_ctime == open_source(tmp_path).changed_at("1.parquet") <= time.time()


def test_a_glob_that_picks_nothing_is_refused_beside_one_that_does(tmp_path):
    touch(tmp_path, "Chess/1.parquet", "Maze/1.parquet")
    with pytest.raises(SourceError, match=r"'Mzae' in the setting include picks no config"):
        open_source(tmp_path, include=["Chess", "Mzae"]).shards()


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_every_skipped_data_file_is_noted_and_no_other_file_is(tmp_path, scheme):
    strays = ["A/b.jsonl.gz", "A/state.json", "c.json", "scores.json"]
    touch(tmp_path, "A/a.jsonl", *strays, "README.md", "A/1.png", ".cache/d.json")
    if scheme:
        fsspec.filesystem("memory").put(f"{tmp_path}/", f"{scheme}{tmp_path}", recursive=True)
    for include, skipped in ([], strays), (["A"], strays[:2]):
        source = open_source(f"{scheme}{tmp_path}", include=include)
        assert listed(source) == [("A", "A/a.jsonl")]
        assert list(source.skipped) == skipped
