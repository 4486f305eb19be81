"""Lineage on a real S3 server."""

import pytest

from mm_assets import open_cache
from mm_assets.errors import StoreError
from mm_assets.lineage.audit import audit
from mm_assets.lineage.catalog import list_releases
from mm_assets.lineage.diff import diff
from mm_assets.lineage.gc import collect
from mm_assets.lineage.trace import trace
from mm_assets.pipeline.build import Build
from mm_assets.sources.identity import sample_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.project import MAZE
from mm_assets_tests.kit.stores import file_of, small_project
from mm_assets_tests.lineage.test_gc import PICTURES, features, show


@pytest.mark.slow
def test_a_store_in_a_bucket_is_audited_repaired_traced_and_collected(
    s3_url, s3_server, standin, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    project = small_project(tmp_path, standin)
    url = project.store = s3_url
    old = project.build()["release"]
    project.write(MAZE, [make_row(20)])
    new = project.build()["release"]
    assert audit(url, deep=True, samples=2).passed

    bucket, name = s3_server.files(), file_of(project, "codes").name
    data = bytearray(bucket.cat(f"{url}/{name}"))
    data[len(data) // 2] ^= 1
    bucket.pipe(f"{url}/{name}", bytes(data))
    assert [fault.name for fault in audit(url).faults] == [name]
    assert project.build()["images_encoded"] == 1

    assert trace(url, sample_id("Maze & Co", MAZE, 2)).release == old
    found = diff(url, old, new)
    assert (len(found.added), len(found.removed), found.changed) == (1, 2, [])
    with Build(project.resolved(), "nightly"), pytest.raises(StoreError, match="run nightly"):
        collect(url, 0, apply=True)
    assert collect(url, 0, apply=True).files == []
    assert old in collect(url, 0, apply=True, grace_hours=0).removed_releases
    assert len(list_releases(url)) == 1
    assert audit(url).passed


@pytest.mark.slow
def test_gc_compacts_in_a_bucket_under_readers_on_other_machines(
    new_chats, s3_url, tmp_path, monkeypatch
):
    def on(machine):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))

    def feature_bytes():
        return sum(one.size for one in Store(s3_url).files.list("data/encoded_cache").values())

    on("builder")
    chats = show(new_chats(tmp_path), "a.jsonl", range(PICTURES))
    chats.build(store=s3_url)
    whole = feature_bytes()
    show(chats, "a.jsonl", range(0, PICTURES, 2)).build(store=s3_url)
    expected = features(open_cache(s3_url))
    on("trainer")
    reader = open_cache(s3_url)
    assert reader[0]["input_ids"].numel()
    on("keeper")

    collect(s3_url, 0, apply=True, grace_hours=0)

    assert feature_bytes() == pytest.approx(whole / 2, rel=0.1)
    assert features(reader) == features(open_cache(s3_url)) == expected
    assert (audit(s3_url).faults, chats.build(store=s3_url)["shards_built"]) == ((), 0)
