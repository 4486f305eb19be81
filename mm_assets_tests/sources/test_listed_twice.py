"""A picture folder in a bucket is listed twice a build, and a change is noticed all the same."""

import json
import pickle
import re
import select
import socket
import socketserver
import threading
from collections import Counter
from contextlib import closing, suppress
from urllib.parse import unquote

import fsspec
import pytest

from mm_assets import open_cache
from mm_assets.building import build
from mm_assets.errors import ShardError
from mm_assets.io.digests import digest_bytes
from mm_assets.io.listings import Listings
from mm_assets.io.remote import RemoteFolder
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.executors import pool
from mm_assets.pipeline.inputs import Inputs
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.cluster import Cluster
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.s3 import HOST, environment_for


@pytest.fixture
def requests(s3_url, s3_server, monkeypatch):
    """The first line of each request that any process makes of the server."""
    seen = bytearray()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            port = int(s3_server.endpoint.rpartition(":")[2])
            with socket.create_connection((HOST, port)) as server, suppress(ConnectionError):
                other = {self.request: server, server: self.request}
                while data := (one := select.select(other, [], [])[0][0]).recv(1 << 16):
                    seen.extend(data if one is self.request else b"")
                    other[one].sendall(data)

    with socketserver.ThreadingTCPServer((HOST, 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever).start()
        for name, value in environment_for(f"http://{HOST}:{relay.server_address[1]}").items():
            monkeypatch.setenv(name, value)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield lambda: re.findall(r"[A-Z]{3,4} /\S+", seen.decode("latin-1"))
        relay.shutdown()
        fsspec.get_filesystem_class("s3").clear_instance_cache()


def uploaded(folder, files, url, pictures="data", count=24):
    chats = Chats(folder)
    chats.source = f"{url}/data"
    names = [f"{'ab'[n % 2]}/{n}.png" for n in range(count)]
    rows = [said(f"<image>{name}?", "So.", image=name) for name in names]
    files.pipe(f"{chats.source}/rows.jsonl", "\n".join(map(json.dumps, rows)).encode())
    files.pipe({f"{url}/{pictures}/{name}": png(n) for n, name in enumerate(names)})
    return chats


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "pictures"),
    [("threads", "data/images"), ("processes", "images"), ("dask", "data")],
)
def test_it_is_listed_twice(tmp_path, s3_url, s3_server, requests, monkeypatch, workers, pictures):
    chats = uploaded(tmp_path, s3_server.files(), s3_url, pictures)
    settings = {"partition_rows": 6, "test_fraction": 0.2}
    settings |= {} if pictures == "data" else {"image_root": f"{s3_url}/{pictures}"}
    if workers == "dask":
        pytest.importorskip("distributed", reason="Dask comes with mm-assets[dask]")
        with closing(Cluster(tmp_path)) as cluster:
            cluster.add("a")
            result = chats.build(dask_scheduler=cluster.address, **settings)
            kept = cluster.client.run_on_scheduler(
                lambda dask_scheduler: dask_scheduler.task_metadata
            )
            assert b".png" not in pickle.dumps(kept)
    else:
        monkeypatch.setattr(pool, "ROWS_PER_PROCESS", 10 if workers == "processes" else 100)
        monkeypatch.setattr(pool, "core_count", lambda: 2)
        result = build(lambda: chats.resolved(**settings), history=workers == "threads")
    assert result["partitions"] > 3
    assert result["images_encoded"] == 24
    # s3fs asks for one key to tell an absent README.md from a folder.
    whole = (one for one in requests() if "list-type" in one and "max-keys=1" not in one)
    lists = (re.search(r"prefix=([^&]*)", one)[1] for one in whole)
    listed = Counter(unquote(prefix).partition("/")[2] for prefix in lists)
    assert listed.pop("images/" if pictures == "images" else "data/") == 2
    assert listed in ({}, {"data/": 1})
    if workers != "threads":  # That build has a report, which looks at each picture that it shows.
        assert not [one for one in requests() if re.match(r"HEAD .*\.png", one)]


@pytest.fixture(params=["memory", "s3"])
def bucket(request, tmp_path):
    url = request.getfixturevalue("s3_url") if request.param == "s3" else f"memory:/{tmp_path}"
    return fsspec.filesystem(request.param), url


def test_a_listing_tells_files_and_folders_of_frames_apart_from_their_neighbours(bucket):
    files, url = bucket
    names = ["a.png", "a/1.png", "a/b/2.png", "a/\u00e9.png", "a0/3.png"]
    files.pipe({f"{url}/{name}": name.encode() for name in names})
    folder = RemoteFolder(url, Listings())
    found = folder.pictures("", ["a0/3.png", "a", "a.png"])
    assert [state and state.size for state in found.values()] == [8, None, 5]
    files.pipe(f"{url}/a/late.png", b"late")
    assert (folder.children("a"), folder.children("c")) == (["1.png", "\u00e9.png"], [])


@pytest.mark.parametrize("before", ["validated_rows", "encoded_cache", "split_manifest"])
def test_a_picture_that_changes_fails_the_build(tmp_path, bucket, monkeypatch, before):
    chats, (files, url) = uploaded(tmp_path, *bucket, count=4), bucket
    method = "raise_failures" if before == "split_manifest" else "run_stage"
    real = getattr(Build, method)

    def changing(running, *stage):
        if stage in ((), (before,)):
            files.pipe(f"{url}/data/b/1.png", png(99))
        return real(running, *stage)

    with monkeypatch.context() as patch:
        patch.setattr(Build, method, changing)
        with pytest.raises(ShardError, match="changed during the build"):
            chats.build()
    chats.build()
    (picture,) = open_cache(chats.store, "all")[1]["preprocessing"]["images"]
    assert digest_bytes(png(99)) in picture.values()


def test_other_bytes_are_not_remembered_for_a_picture_that_comes_back(tmp_path, s3_url, s3_server):
    """S3's stamp is a digest, so it comes back with the picture."""
    chats, name = uploaded(tmp_path, files := s3_server.files(), s3_url), f"{s3_url}/data/a/0.png"

    def listed():
        inputs = Inputs(chats.resolved().settings)
        return inputs.source.shards() and inputs.source

    source = listed()
    files.pipe(name, png(0)[::-1])
    with pytest.raises(ShardError, match=r"a/0.png, .* changed"):
        source.inspect("rows.jsonl")
    files.pipe(name, png(0))
    source = listed()
    row, *_ = source.rows(source.inspect("rows.jsonl"), None)
    assert row.open(row.conversation().media[0]).read() == png(0)
