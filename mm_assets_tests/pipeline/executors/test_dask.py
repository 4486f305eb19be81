import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import wait
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import dagster as dg
import psutil
import pytest

from mm_assets import open_cache
from mm_assets.defs.history.instance import open_instance
from mm_assets.demo.standin import write_standin
from mm_assets.errors import SettingsError, ShardError, WorkerError
from mm_assets.pipeline.progress import Progress
from mm_assets.store.store import Store
from mm_assets_tests.kit import chores
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.chores import Listener, wait_until
from mm_assets_tests.kit.clip_chats import ClipChats
from mm_assets_tests.kit.clips import asked, spoil, write_clip
from mm_assets_tests.kit.cluster import HOST, Cluster
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.project import command_after
from mm_assets_tests.kit.trial import ROWS

distributed = pytest.importorskip("distributed", reason="Dask comes with mm-assets[dask]")
from mm_assets.pipeline.executors import dask_pool  # noqa: E402
from mm_assets.pipeline.executors.dask_pool import DaskPool  # noqa: E402
from mm_assets.pipeline.executors.dask_worker import TOPIC  # noqa: E402

pytestmark = pytest.mark.slow

# A picture to a batch, so that features do not depend on how the work is cut.
EXACT = {"precision": "float32", "max_vision_patch_tokens": 1}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("dask"))) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    """Two workers, which stay from test to test unless one kills them."""
    for name, process in list(running.workers.items()):
        if name not in "ab" or process.poll() is not None:
            running.kill(name)
    running.add(*(name for name in "ab" if name not in running.workers))
    return running


@pytest.fixture
def empty(running):
    running.kill(*running.workers)
    return running


@pytest.fixture
def chats(tmp_path):
    return with_pictures(Chats(tmp_path), "rows.jsonl", range(10, 34))


@pytest.fixture
def notes(monkeypatch):
    monkeypatch.setattr(Progress, "note", staticmethod((heard := []).append))
    return heard


@pytest.fixture
def unmoved(monkeypatch):
    """No task is taken back because a worker is slow to start it."""
    monkeypatch.setattr(dask_pool, "_PATIENCE_SECONDS", float("inf"))


@pytest.fixture
def hurried(monkeypatch, unmoved):
    """A minute's wait for workers takes half a second, yet the scheduler has it all to answer."""
    clock = SimpleNamespace(monotonic=lambda: 120 * time.monotonic())
    monkeypatch.setattr(dask_pool, "time", clock)


def with_pictures(chats, shard, numbers, size=(64, 64)):
    for number in numbers:
        (chats.source / f"{number}.png").write_bytes(png(number, size))
    return chats.write(shard, [said(f"<image>{n}?", "So.", image=f"{n}.png") for n in numbers])


def pool_on(cluster, project, progress=None, **changes):
    return chores.pool_of(project, progress, dask_scheduler=cluster.address, **changes)


def build_on(cluster, project, **changes):
    return project.build(dask_scheduler=cluster.address, **EXACT, **changes)


def local_release(project, **changes):
    return project.build(store=project.folder / "local", **EXACT, **changes)["release"]


def test_any_model_gives_the_same_release_on_a_cluster(cluster, tiny, tmp_path):
    chats = Chats(tmp_path, tiny("llava_onevision")).write("rows.jsonl", ROWS)
    settings = {"cut": "tower", "feature_dtype": "int8"}
    assert build_on(cluster, chats, **settings)["release"] == local_release(chats, **settings)
    assert not list(chats.store.glob("scratch/dask/*"))


def test_clips_give_the_same_release_on_a_cluster(cluster, tiny, tmp_path):
    chats = ClipChats(tmp_path, tiny("qwen3_vl")).mixed()
    result = build_on(cluster, chats)
    assert (result["images_encoded"], result["videos_encoded"]) == (2, 4)
    assert result["release"] == local_release(chats)


def test_a_worker_finds_a_clip_damaged_and_the_build_rejects_it(cluster, tiny, tmp_path):
    chats = Chats(tmp_path, tiny("qwen3_vl"))
    write_clip(chats.source / "good.mp4")
    spoil(write_clip(chats.source / "spoilt.mp4", seed=1), keyframe=2)
    chats.write("a.jsonl", [asked("spoilt.mp4"), asked("good.mp4")])
    chats.write("b.jsonl", [asked("spoilt.mp4", "Again?"), asked("good.mp4", "Again?")])
    result = build_on(cluster, chats)
    assert (result["rows"], result["rejected"], result["videos_encoded"]) == (2, 2, 1)


def test_every_socket_is_on_loopback(cluster):
    processes = [cluster.scheduler, *cluster.workers.values()]
    sockets = [s for process in processes for s in psutil.Process(process.pid).net_connections()]
    assert {end.ip for s in sockets for end in (s.laddr, s.raddr) if end} == {HOST}


def test_the_model_stays_warm_while_source_and_model_are_read_afresh(cluster, chats, tmp_path):
    def models(folder):
        with pool_on(cluster, chats) as pool:
            both = [pool.submit(chores.meet, folder, 2, on_device=True) for _ in range(2)]
            return dict(future.result() for future in both)

    chats.model = write_standin(tmp_path / "model")
    build_on(cluster, chats)
    before = models(tmp_path / "before")
    assert [len(held) for held in before.values()] == [1, 1]

    with_pictures(chats, "more.jsonl", range(40, 48))
    assert build_on(cluster, chats)["images_encoded"] == 8
    assert models(tmp_path / "after") == before

    write_standin(chats.model, seed=1)
    build_on(cluster, chats)
    local_release(chats)
    ours, local = (open_cache(store, "all") for store in (chats.store, tmp_path / "local"))
    for one, other in zip(ours, local, strict=True):
        assert one["visual_codes_packed"].equal(other["visual_codes_packed"])


def test_every_task_may_run_twice(cluster, chats, monkeypatch):
    submit = DaskPool.submit

    def twice(self, *arguments, **options):
        twin = submit(self, *arguments, **options)
        future = submit(self, *arguments, **options)
        wait([twin])
        return future

    monkeypatch.setattr(DaskPool, "submit", twice)
    assert build_on(cluster, chats)["release"] == local_release(chats)


def test_notes_counts_and_bugs_come_back(cluster, chats):
    progress = Progress(heard := Listener())
    progress.start("stage", 10, "rows")
    with pool_on(cluster, chats, progress) as pool:
        pool.submit(chores.chatter).result()
        with pytest.raises(KeyError) as bug:
            pool.submit(chores.fail).result()
    progress.finish()
    assert heard.positions["stage"].done == 7
    assert heard.notes in (["Worker a: halfway"], ["Worker b: halfway"])
    assert "chores.py" in bug.value.__notes__[0]


def test_dask_has_every_task_until_the_pool_is_closed(cluster, chats, tmp_path):
    def tasks():
        return sum(map(len, cluster.client.processing().values()))

    with pool_on(cluster, chats) as pool:
        for _ in range(20):
            pool.submit(chores.until, tmp_path / "never", on_device=True)
        wait_until(lambda: tasks() == 20 and chores.started_in(tmp_path))
    wait_until(lambda: (tmp_path / "cancelled").exists() and not tasks(), 20)


def test_a_killed_client_stops_its_running_task(cluster, tmp_path):
    script = f"""
from mm_assets_tests.kit import chats, chores
with chores.pool_of(chats.Chats({str(tmp_path)!r}), dask_scheduler={cluster.address!r}) as pool:
    pool.submit(chores.until, {str(tmp_path / "never")!r}).result()
"""
    root = chores.__file__.rpartition("mm_assets_tests")[0]
    with subprocess.Popen([sys.executable, "-c", script], cwd=root) as client:
        try:
            wait_until(lambda: chores.started_in(tmp_path))
        finally:
            client.kill()
    wait_until((tmp_path / "cancelled").exists, 20)


def test_a_shard_that_changes_is_the_shards_fault_and_not_a_workers(cluster, chats, monkeypatch):
    submit = DaskPool.submit

    def after_an_edit(self, task, stage, *rest, **options):
        if stage.name == "validated_rows":
            chats.write("rows.jsonl", [said("Is it so?", "No.")])
        return submit(self, task, stage, *rest, **options)

    monkeypatch.setattr(DaskPool, "submit", after_an_edit)
    with pytest.raises(ShardError, match=r"rows\.jsonl changed during the build"):
        build_on(cluster, chats)


def test_workers_of_another_version_or_without_the_package_are_passed_over(
    cluster, chats, tmp_path, notes
):
    (tmp_path / "old/mm_assets-0.0.1.dist-info").mkdir(parents=True)
    (tmp_path / "old/mm_assets-0.0.1.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: mm-assets\nVersion: 0.0.1\n"
    )
    cluster.add("old", first_on_path=tmp_path / "old")
    cluster.add("bare", first_on_path=cluster.bare)

    assert build_on(cluster, chats)["images_encoded"] == 24

    where = cluster.addresses()
    assert any(f"{where['old']} has version 0.0.1 of mm-assets" in note for note in notes)
    assert any(f"{where['bare']} cannot import mm-assets" in note for note in notes)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("store", "is not the same store here"),
        ("source", "does not see the same source as the build"),
        ("model", "encoder has fingerprint"),
    ],
)
def test_a_worker_that_sees_something_else_at_a_path_is_refused(
    cluster, chats, tmp_path, monkeypatch, hurried, place, cause
):
    # One path, and another folder for each process: that is how two machines' disks look.
    monkeypatch.chdir(tmp_path)
    name = f"{tmp_path.name}-{place}"
    theirs = psutil.Process(cluster.workers["a"].pid).cwd()
    if place == "model":
        write_standin(tmp_path / name)
        write_standin(tmp_path / "other", seed=1).rename(f"{theirs}/{name}")
    if place == "source":
        shutil.copytree(chats.source, tmp_path / name)

    with pytest.raises(WorkerError, match=f"(?s)2 connected, 2 refused.*{cause}"):
        build_on(cluster, chats, dask_timeout=60, **{place: f"/proc/self/cwd/{name}"})


def test_of_two_workers_with_one_gpu_the_second_is_refused(cluster, chats, notes):
    cluster.client.run(chores.pretend_mps, True)
    with pool_on(cluster, chats, device="mps") as pool:
        futures = [pool.submit(chores.place, on_device=True) for _ in range(6)]
        [(_, device)] = {future.result() for future in futures}
    cluster.client.run(chores.pretend_mps, False)
    assert device == "mps"
    assert any("Other processes hold every device here (mps)" in note for note in notes)


def test_a_task_that_a_busy_worker_does_not_start_goes_to_another(cluster, chats, tmp_path):
    with pool_on(cluster, chats) as other_build:
        other_build.submit(chores.until, tmp_path / "never", on_device=True)
        [busy] = wait_until(lambda: chores.started_in(tmp_path))
        with pool_on(cluster, chats, store=tmp_path / "second") as pool:
            futures = [pool.submit(chores.place, on_device=True) for _ in range(6)]
            assert busy not in {future.result(60)[0] for future in futures}
            # A task that was taken back must not also run once its first worker is free.
            wait_until(lambda: sum(map(len, cluster.client.processing().values())) == 1, 20)


def test_a_stopped_command_ends_its_tasks_and_dagster_has_its_metadata(cluster, chats, tmp_path):
    with_pictures(chats, "large.jsonl", range(100, 220), size=(896, 896))
    chats.model = write_standin(tmp_path / "model")
    options = chats.options(dask_scheduler=cluster.address, checkpoint_seconds=0)
    cluster.client.run(chores.hold_model, after=40)
    try:
        with subprocess.Popen([*command_after(""), "build", *options]) as command:
            wait_until(lambda: any(chats.store.glob("data/encoded_cache/*.safetensors")), 120)
            command.send_signal(signal.SIGINT)
        assert command.returncode == 130
        busy = partial(cluster.client.run, lambda dask_worker: dask_worker.state.executing_count)
        wait_until(lambda: not any(busy().values()))
    finally:
        cluster.client.run(chores.free_model)
    # The workers stopped before they had finished, and kept what they had encoded.
    assert 0 < chats.build_by_command(dask_scheduler=cluster.address)["images_encoded"] < 144
    with open_instance(Store(chats.store)) as instance:
        events = instance.fetch_materializations(dg.AssetKey("tokenized_rows"), 9).records
    shown = {event.partition_key: event.asset_materialization.metadata for event in events}
    assert [shown[key]["accepted"].value for key in ("large.jsonl", "rows.jsonl")] == [120, 24]


def test_a_worker_that_is_killed_costs_only_its_unsaved_work(cluster, chats, tmp_path, notes):
    with_pictures(chats, "rows.jsonl", range(10, 106))
    cluster.client.run(chores.die_after_entries, 3, str(tmp_path))

    assert build_on(cluster, chats)["release"] == local_release(chats)

    assert sum(process.poll() is not None for process in cluster.workers.values()) == 1
    assert any("has gone. Its task goes to another" in note for note in notes)
    made = (tmp_path / "made").read_text().split()
    assert len(made) == len(set(made)) == 96


def test_a_worker_that_joins_late_gets_tasks_though_the_first_has_spare_threads(
    empty, chats, tmp_path
):
    empty.add("early", threads=8)
    with pool_on(empty, chats) as pool:
        both = [pool.submit(chores.meet, tmp_path / "met", 2, on_device=True) for _ in range(2)]
        wait_until((tmp_path / "met").exists)
        empty.add("late", threads=8)
        assert len({future.result()[0] for future in both}) == 2


def test_without_a_gpu_worker_or_any_worker_the_timeout_ends_the_build(empty, chats, hurried):
    empty.add("cpu", gpu=False)
    with pool_on(empty, chats, dask_timeout=60) as pool:
        assert pool.submit(chores.place).result()
        with pytest.raises(WorkerError, match=r"lacked a fit worker with a GPU resource.*1 conn"):
            pool.submit(chores.place, on_device=True).result()
        with pytest.raises(WorkerError, match=r"lacked a fit worker \(0 connected"):
            pool.submit(chores.crash).result()


def test_a_task_that_keeps_killing_workers_is_given_up(empty, chats):
    empty.add("x", "y", "z")
    with (
        pool_on(empty, chats) as pool,
        pytest.raises(WorkerError, match="3 workers died at one task"),
    ):
        pool.submit(chores.crash).result()


def test_a_task_is_not_blamed_for_deaths_while_it_waits(empty, chats, tmp_path, unmoved):
    folders = [tmp_path / name for name in "012"]
    for folder in folders:
        folder.mkdir()
    with pool_on(empty, chats) as pool:
        futures = [pool.submit(chores.until, folder / "go", on_device=True) for folder in folders]
        # Two deaths at each of the first two tasks. At four, Dask gives up all that were waiting.
        for name, folder in zip("wxyz", sorted(folders[:2] * 2), strict=True):
            empty.add(name)
            if name == "y":
                (folders[0] / "go").touch()
            wait_until(lambda n=name, f=folder: empty.workers[n].pid in chores.started_in(f))
            empty.kill(name)
        for folder in folders:
            (folder / "go").touch()
        empty.add("last")
        assert {future.result(60) for future in futures[1:]} == {empty.workers["last"].pid}


def test_a_build_makes_an_adaptive_cluster_grow_from_no_worker_to_two(chats, tmp_path):
    with_pictures(chats, "more.jsonl", range(100, 220))
    # Or the first worker might have done it all before a second has started.
    waiting_for_a_second = f"""
from mm_assets_tests.kit import chores
chores.hold_model(0, lambda worker: chores.meet(worker, {str(tmp_path / "met")!r}, 2))
"""
    with distributed.LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        resources={"GPU": 1},
        host=HOST,
        dashboard_address=f"{HOST}:0",
        worker_dashboard_address=f"{HOST}:0",
        local_directory=tmp_path,
        preload=[waiting_for_a_second],
    ) as cluster:
        cluster.adapt(minimum=0, maximum=2)
        built = chats.build_by_command(dask_scheduler=cluster.scheduler_address)
        events = cluster.scheduler.get_events(TOPIC)
    assert built["images_encoded"] == 144
    counts = [(key, worker) for _, (key, worker, kind, n) in events if kind == "advance" and n]
    assert len({worker for key, worker in counts if key.startswith("run_chunk")}) >= 2


def test_a_scheduler_that_dies_or_was_never_there_is_named(chats, tmp_path):
    with closing(Cluster(tmp_path)) as doomed, pool_on(doomed, chats, dask_timeout=3) as pool:
        doomed.client.close()
        future = pool.submit(chores.place)
        doomed.scheduler.kill()
        with pytest.raises(WorkerError, match=f"{doomed.address} has gone"):
            future.result()
    with pytest.raises(WorkerError, match=f"No Dask scheduler answers at {doomed.address}"):
        build_on(doomed, chats, dask_timeout=0.3)


def test_without_dask_the_extra_is_named(chats, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(SettingsError, match=r"mm-assets\[dask\]"):
        chats.build(dask_scheduler=f"tcp://{HOST}:1")
