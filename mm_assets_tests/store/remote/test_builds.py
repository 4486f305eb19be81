import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import fsspec
import pytest
from torch.utils.data import DataLoader

from mm_assets import open_cache
from mm_assets.errors import StoreError
from mm_assets.graph import run_steps
from mm_assets.io.remote import RemoteFolder
from mm_assets.io.s3 import S3Bucket
from mm_assets.lineage.audit import audit
from mm_assets.lineage.checks import require_sound
from mm_assets.lineage.gc import collect
from mm_assets.lineage.trace import trace
from mm_assets.pipeline.build import Build
from mm_assets.store.files import lease
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.cluster import Cluster
from mm_assets_tests.kit.corpus import make_row, write_lines, zebra_row
from mm_assets_tests.kit.project import MAZE, Project, run_command
from mm_assets_tests.kit.s3 import ACCESS_KEY, SECRET_KEY
from mm_assets_tests.kit.stores import file_of


@pytest.fixture(scope="module")
def local(tmp_path_factory, standin):
    """The same rows built in a folder, and that build's release."""
    project = Project(tmp_path_factory.mktemp("local"), standin).with_shards()
    return project, project.build()["release"]


@pytest.fixture
def remote(project, s3_url, s3_server):
    """Source and store in the bucket."""
    s3_server.files().put(f"{project.source}/", f"{s3_url}/source", recursive=True)
    project.source, project.store = f"{s3_url}/source", f"{s3_url}/store"
    return project


def codes(items):
    return {item["sample_id"]: item["visual_codes_packed"].tolist() for item in items}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_bucket_gets_the_cache_that_a_folder_gets(
    remote, local, new_machine, downloads, monkeypatch, tmp_path, caplog
):
    assert remote.build()["release"] == local[1]
    assert not (tmp_path / "s3:").exists()
    assert not [name for name in downloads if name.startswith("data/")]

    new_machine()
    downloads.clear()
    with monkeypatch.context() as patch, Build(remote.resolved(), "again") as build:
        patch.setattr(RemoteFolder, "read", lambda *_: pytest.fail("A shard was downloaded."))
        assert build.plan().release.release == local[1]
    assert not [name for name in downloads if name.startswith("data/")]

    expected = codes(open_cache(local[0].store))
    cache = open_cache(remote.store, "all", local_copy=tmp_path / "ranks")
    workers = DataLoader(cache, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert codes(workers) == expected
    downloads.clear()
    assert codes(pickle.loads(pickle.dumps(cache))) == expected
    assert not [name for name in downloads if name.startswith("data/")]

    whole = sum(path.stat().st_size for path in (tmp_path / "ranks").glob("*.copy"))
    small = open_cache(remote.store, local_copy=tmp_path / "small", local_copy_gb=whole / 2e9)
    assert codes(small) == expected
    assert sum(path.stat().st_size for path in (tmp_path / "small").glob("*.copy")) <= whole / 2
    assert "raise it" in caplog.text


@pytest.mark.slow
def test_a_store_copied_to_a_bucket_is_traced_audited_mended_and_collected(
    local, project, s3_url, s3_server, new_machine
):
    bucket = s3_server.files()
    bucket.put(f"{local[0].store}/", s3_url, recursive=True)
    project.store = s3_url
    assert project.build()["shards_built"] == 0
    sample = open_cache(s3_url)[0]["sample_id"]
    assert trace(s3_url, sample).sample_id == sample

    hit = file_of(project, "codes")
    data = bytearray(bucket.cat_file(f"{s3_url}/{hit.name}"))
    data[len(data) // 2] ^= 1
    bucket.pipe_file(f"{s3_url}/{hit.name}", bytes(data), Metadata={"sha256": hit.sha256})
    assert [fault.name for fault in audit(s3_url).faults] == [hit.name]
    new_machine()
    assert project.build()["shards_built"] == 1
    assert audit(s3_url).passed

    project.write(MAZE, [make_row(40), make_row(41)])
    project.build()
    assert not collect(s3_url, 0, apply=True).files
    collected = collect(s3_url, 0, apply=True, grace_hours=0)
    assert local[1] in collected.removed_releases
    assert not any(bucket.exists(f"{s3_url}/{name}") for name in collected.files)
    assert audit(s3_url, deep=True, samples=2).passed


@pytest.mark.slow
def test_of_two_builders_one_waits_and_finds_the_work_done(remote, local):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: remote.build(), range(2)))
    assert sorted(result["images_encoded"] for result in results) == [0, 24]
    assert {result["release"] for result in results} == {local[1]}


def test_a_build_that_lost_its_lease_does_not_publish(remote):
    other = Store(remote.store)
    with Build(remote.resolved(max_source_shards=1), "first") as build:
        list(run_steps(build, ["split_manifest"]))
        other.files.delete(lease.NAME)
        with other.files.lock("second", 0, print), pytest.raises(StoreError, match="was lost to"):
            build.run_release(require_sound)
    assert current_id(other) is None
    assert not other.files.list("releases")


@pytest.mark.slow
def test_a_build_rides_out_a_restart_of_the_server(remote, local, s3_server, monkeypatch, caplog):
    upload, first = S3Bucket.upload, threading.Lock()
    restart = threading.Thread(target=s3_server.start)

    def crashing(self, name, *more):
        if name.startswith("data/encoded_cache") and first.acquire(blocking=False):
            s3_server.stop()
            restart.start()
        upload(self, name, *more)

    monkeypatch.setattr(S3Bucket, "upload", crashing)
    assert remote.build()["release"] == local[1]
    restart.join()
    assert "Trying again" in caplog.text
    assert SECRET_KEY not in caplog.text
    assert audit(remote.store).passed


@pytest.mark.slow
def test_the_command_on_a_cluster_and_a_bucket_writes_no_key_anywhere(
    remote, s3_url, s3_server, new_machine, tmp_path
):
    pytest.importorskip("distributed", reason="Dask is not installed")
    with closing(Cluster(tmp_path)) as cluster:
        cluster.add("far", threads=2, environment={"XDG_CACHE_HOME": str(new_machine())})
        home = new_machine()
        done = run_command("build", "--json", *remote.options(dask_scheduler=cluster.address))

    assert json.loads(done.stdout)["images_encoded"] == 24
    assert list(home.glob("mm-assets/stores/*/dagster/history/*.db"))
    written = {
        "output": (done.stdout + done.stderr).encode(),
        **s3_server.files().cat(s3_url, recursive=True, on_error="omit"),
        **{path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()},
    }
    keys = (ACCESS_KEY.encode(), SECRET_KEY.encode())
    assert [name for name, data in written.items() if any(key in data for key in keys)] == []


def test_a_store_on_another_kind_of_url_is_read_but_not_built_in(local, project, tmp_path):
    url = f"memory:/{tmp_path}"
    fsspec.filesystem("memory").put(f"{local[0].store}/", url, recursive=True)
    assert codes(open_cache(url)) == codes(open_cache(local[0].store))
    assert audit(url).passed
    with pytest.raises(StoreError, match="no conditional write for memory://"):
        project.build(store=url)


def test_a_signed_url_in_a_shard_does_not_reach_the_bucket(project, s3_url, s3_server):
    row = zebra_row() | {"problem_image_1": "s3://pictures/1.png?Signature=hunter2"}
    write_lines(project.source / "Links/0.jsonl", [row])
    assert project.run_steps("validated_rows", store=s3_url, include=["Links"]).built
    written = s3_server.files().cat(s3_url, recursive=True, on_error="omit")
    assert any("scratch/memo" in name for name in written)
    assert not [name for name, data in written.items() if b"hunter2" in data]
