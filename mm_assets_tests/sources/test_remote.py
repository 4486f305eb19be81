import threading
import time
import traceback

import fsspec
import numpy as np
import pytest

from mm_assets.errors import ShardError, SourceError
from mm_assets.io.remote import RemoteFolder
from mm_assets_tests.kit.corpus import png, write_graph_shard, write_lines, write_shard, zebra_row
from mm_assets_tests.kit.s3 import ACCESS_KEY
from mm_assets_tests.kit.validation import open_source, results

ROWS = [zebra_row(seed, reasoning=9 + seed, size=(8, 8)) for seed in range(3)]
PATH = "Chess & Go/1.parquet"


@pytest.fixture(params=["memory", "s3"])
def bucket(request, tmp_path):
    """A URL, and a function that writes a file under it."""
    url = request.getfixturevalue("s3_url") if request.param == "s3" else f"memory:/{tmp_path}"
    files = fsspec.filesystem(request.param)
    return url, lambda path, data: files.pipe_file(f"{url}/{path}", data)


@pytest.fixture
def folder(tmp_path, bucket):
    """A source on disk, of which the bucket holds a copy."""
    folder = tmp_path / "source"
    write_shard(folder / PATH, ROWS)
    write_graph_shard(folder, folder / "overlay", ROWS)
    write_lines(folder / "Maze" / "1.jsonl", [zebra_row()])
    write_shard(folder / ".hidden" / "1.parquet", ROWS)
    for file in folder.rglob("*"):
        if file.is_file():
            bucket[1](file.relative_to(folder).as_posix(), file.read_bytes())
    return folder


def test_a_bucket_gives_what_a_folder_gives(bucket, folder):
    url, write = bucket
    write("store/table.parquet", b"no shard")
    found = results(f"{url}/", overlay=f"{url}/overlay", store=f"{url}/store")
    assert found == results(folder, overlay=str(folder / "overlay"))
    assert results(f"{url}/Maze/1.jsonl") == results(folder / "Maze" / "1.jsonl")
    assert open_source(url).changed_at(PATH) == pytest.approx(time.time(), abs=600)


def test_an_unchanged_shard_is_recognised_without_a_download(bucket, folder, tmp_path, monkeypatch):
    def inspect():
        source = open_source(bucket[0], tmp_path / "memo")
        return [source.inspect(shard.path) for shard in source.shards()]

    facts = inspect()
    assert facts[0] == open_source(folder).inspect(PATH)
    monkeypatch.setattr(RemoteFolder, "read", lambda *_: pytest.fail("downloaded"))
    assert inspect() == facts


def test_a_changed_shard_or_picture_is_noticed(bucket, folder, tmp_path):
    url, write = bucket
    source = open_source(url, tmp_path / "memo")
    shard, lines = source.inspect(PATH), source.inspect("Maze/1.jsonl")
    rows = source.rows(shard, None)
    next(rows)
    write(PATH, (folder / PATH).read_bytes().replace(b"figure", b"FIGURE"))
    write("Maze/images/1-0-problem_image_1.png", png(5))
    with pytest.raises(ShardError, match="changed during the build"):
        list(rows)
    assert source.inspect(PATH).sha256 != shard.sha256
    assert source.inspect("Maze/1.jsonl").pictures_sha256 != lines.pictures_sha256


def test_an_empty_prefix_says_so(bucket):
    with pytest.raises(SourceError, match="holds no shard"):
        open_source(bucket[0]).shards()


def test_an_unknown_scheme_says_so():
    with pytest.raises(SourceError, match="Nothing installed can read s4://"):
        open_source("s4://bucket").shards()


def test_a_wrong_key_is_reported_without_being_shown(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    with pytest.raises(SourceError, match=r"cannot be listed.*signature") as failure:
        open_source(s3_url).shards()
    shown = "".join(traceback.format_exception(failure.value))
    assert "a-wrong-secret" not in shown
    assert ACCESS_KEY not in shown


@pytest.mark.slow
def test_rows_stream_on_across_a_restart_of_the_server(s3_server, s3_url, tmp_path):
    noise = np.random.default_rng(0)
    pictures = [noise.bytes(500_000) for _ in range(60)]
    shard = write_shard(tmp_path / "1.parquet", [zebra_row(reasoning=[p]) for p in pictures], 5)
    s3_server.files().pipe_file(f"{s3_url}/1.parquet", shard.read_bytes())
    source = open_source(s3_url)
    rows = source.rows(source.inspect("1.parquet"), None)
    first = next(rows)
    s3_server.stop()
    restart = threading.Timer(15, s3_server.start)
    restart.start()
    try:
        assert [row.image_bytes("reasoning_image_1") for row in (first, *rows)] == pictures
    finally:
        restart.join()
