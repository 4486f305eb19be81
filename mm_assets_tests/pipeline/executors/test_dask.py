import shutil
import signal
import subprocess
import sys
from concurrent.futures import wait
from contextlib import closing, contextmanager

import dagster as dg
import numpy as np
import psutil
import pytest

from mm_assets import open_cache
from mm_assets.defs.launching.instance import open_instance
from mm_assets.demo.standin import write_standin
from mm_assets.errors import SettingsError, ShardError, WorkerError
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.progress import Progress
from mm_assets.store.store import Store
from mm_assets_tests.kit import chores
from mm_assets_tests.kit.chats import Chats
from mm_assets_tests.kit.cluster import HOST, Cluster, wait_until
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.project import CHESS_0, COMMAND, MAZE
from mm_assets_tests.kit.trial import ROWS

pytest.importorskip("distributed", reason="Dask is not installed; it comes with mm-assets[dask]")
from mm_assets.pipeline.executors.dask_pool import DaskPool

pytestmark = pytest.mark.slow

EXACT = {"precision": "float32"}


class Listener:
    def __init__(self):
        self.notes, self.positions = [], {}

    def note(self, text):
        self.notes.append(text)

    def show(self, position):
        self.positions[position.stage] = position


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


@pytest.fixture(scope="module")
def spare(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("dask"))) as cluster:
        yield cluster


@pytest.fixture
def empty(spare):
    spare.kill(*spare.workers)
    return spare


def test_any_model_gives_the_same_release_on_a_cluster(cluster, tiny, tmp_path):
    chats = Chats(tmp_path, tiny("llava_onevision")).write("rows.jsonl", ROWS)
    settings = {"cut": "tower", "feature_dtype": "int8", **EXACT}
    expected = chats.build(store=tmp_path / "alone", **settings)["release"]
    assert chats.build(dask_scheduler=cluster.address, **settings)["release"] == expected


@contextmanager
def pool_on(cluster, project, progress=None, **changes):
    settings = project.resolved(dask_scheduler=cluster.address, **changes).settings
    Store(settings.store).mark()  # As a build does before it opens a pool.
    with closing(DaskPool(Inputs(settings), "run", progress or Progress())) as pool:
        yield pool


def build_on(cluster, project, **changes):
    heard = Listener()
    resolved = project.resolved(dask_scheduler=cluster.address, **EXACT, **changes)
    with Build(resolved, "run", Progress(heard)) as build:
        build.run_all()
    return build, heard


def assert_like_a_local_build(project):
    project.build(store=project.folder / "local", **EXACT)
    local, ours = open_cache(project.folder / "local"), open_cache(project.store)
    assert ours.manifest.drop(columns="trace_problem_image_columns").equals(
        local.manifest.drop(columns="trace_problem_image_columns")
    )
    assert ours.rejects.equals(local.rejects)
    for one, other in zip(ours, local, strict=True):
        assert one["input_ids"].equal(other["input_ids"])
        assert one["labels"].equal(other["labels"])
        flipped = one["visual_codes_packed"] ^ other["visual_codes_packed"]
        assert np.unpackbits(flipped.numpy()).mean() <= 1e-3


def test_a_cluster_makes_what_one_machine_makes_and_reports_progress(cluster, project):
    build, heard = build_on(cluster, project)

    assert_like_a_local_build(project)
    assert build.computed["encoded_cache"] == 24
    assert heard.positions["encoded_cache"].done == 24
    assert heard.positions["validated_rows"].done == 13
    assert not list(project.store.glob("scratch/dask/*"))


def test_every_socket_is_on_loopback(cluster):
    processes = [cluster.scheduler, *cluster.workers.values()]
    sockets = [s for process in processes for s in psutil.Process(process.pid).net_connections()]
    assert {end.ip for s in sockets for end in (s.laddr, s.raddr) if end} == {HOST}


def test_the_model_stays_warm_while_source_and_model_are_read_afresh(cluster, project, tmp_path):
    def models():
        with pool_on(cluster, project) as pool:
            both = [pool.submit(chores.whereabouts, 0.2, on_device=True) for _ in range(2)]
            return dict(future.result() for future in both)

    model = project.own_model()
    build_on(cluster, project)
    before = models()
    assert [len(held) for held in before.values()] == [1, 1]

    project.write(MAZE, [make_row(seed) for seed in range(20, 24)])
    assert build_on(cluster, project)[0].computed["encoded_cache"] == 8
    assert models() == before

    write_standin(model, seed=1)
    assert build_on(cluster, project)[0].computed["encoded_cache"] == 24
    assert_like_a_local_build(project)


def test_every_task_may_run_twice(cluster, project, monkeypatch):
    submit = DaskPool.submit

    def twice(self, *arguments, **options):
        twin = submit(self, *arguments, **options)
        future = submit(self, *arguments, **options)
        wait([twin])
        return future

    with monkeypatch.context() as patch:
        patch.setattr(DaskPool, "submit", twice)
        build_on(cluster, project)
    assert_like_a_local_build(project)


def test_notes_counts_and_bugs_come_back(cluster, project):
    heard = Listener()
    progress = Progress(heard)
    progress.start("stage", 10, "rows")
    with pool_on(cluster, project, progress) as pool:
        pool.submit(chores.chatter).result()
        with pytest.raises(KeyError) as bug:
            pool.submit(chores.fail).result()
    progress.tick()
    assert heard.positions["stage"].done == 7
    assert heard.notes in (["Worker a: halfway"], ["Worker b: halfway"])
    assert "chores.py" in bug.value.__notes__[0]


def test_closing_the_pool_stops_a_running_task(cluster, project, tmp_path):
    with pool_on(cluster, project) as pool:
        pool.submit(chores.until_cancelled, tmp_path)
        wait_until((tmp_path / "started").exists)
    wait_until((tmp_path / "cancelled").exists, 20)


def test_a_killed_client_stops_its_running_task(cluster, project, tmp_path):
    script = f"""
from mm_assets.settings import Settings
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.executors.dask_pool import DaskPool
from mm_assets_tests.kit import chores
inputs = Inputs(Settings(**{project.settings(dask_scheduler=cluster.address)!r}))
inputs.store.mark()
DaskPool(inputs, "run", Progress()).submit(chores.until_cancelled, {str(tmp_path)!r}).result()
"""
    root = chores.__file__.rpartition("mm_assets_tests")[0]
    with subprocess.Popen([sys.executable, "-c", script], cwd=root) as client:
        try:
            wait_until((tmp_path / "started").exists)
        finally:
            client.kill()
    wait_until((tmp_path / "cancelled").exists, 20)


def test_a_shard_that_changes_is_the_shards_fault_and_not_a_workers(cluster, project, monkeypatch):
    submit = DaskPool.submit

    def after_an_edit(self, task, stage, partition, *rest, **options):
        if (stage.name, partition.shard.path) == ("validated_rows", CHESS_0):
            project.write(CHESS_0, [make_row(50)])
        return submit(self, task, stage, partition, *rest, **options)

    monkeypatch.setattr(DaskPool, "submit", after_an_edit)
    with pytest.raises(ShardError, match=f"{CHESS_0} changed during the build"):
        build_on(cluster, project)


def test_workers_of_another_version_or_without_the_package_are_passed_over(
    cluster, project, tmp_path
):
    (tmp_path / "old/mm_assets-0.0.1.dist-info").mkdir(parents=True)
    (tmp_path / "old/mm_assets-0.0.1.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: mm-assets\nVersion: 0.0.1\n"
    )
    cluster.add("old", gpu=False, first_on_path=tmp_path / "old")
    cluster.add("bare", gpu=False, first_on_path=cluster.bare)

    build, heard = build_on(cluster, project)

    assert build.computed["encoded_cache"] == 24
    where = cluster.addresses()
    assert any(f"{where['old']} has version 0.0.1 of mm-assets" in note for note in heard.notes)
    assert any(f"{where['bare']} cannot import mm-assets" in note for note in heard.notes)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("place", "said"),
    [
        ("store", "is not the same store here"),
        ("source", "does not see the same source as the build"),
        ("model", "encoder has fingerprint"),
    ],
)
def test_a_worker_that_sees_something_else_at_a_path_is_refused(
    cluster, project, tmp_path, place, said
):
    # One path, and another folder for each process: that is how two machines' disks look.
    name = f"{tmp_path.name}-{place}"
    theirs = psutil.Process(cluster.workers["a"].pid).cwd()
    if place == "model":
        shutil.copytree(project.model, tmp_path / name)
        write_standin(tmp_path / "other", seed=1).rename(f"{theirs}/{name}")
    if place == "source":
        shutil.copytree(project.source, tmp_path / name)

    with pytest.raises(WorkerError, match=f"(?s)2 connected, 2 refused.*{said}"):
        build_on(cluster, project, dask_timeout=0.5, **{place: f"/proc/self/cwd/{name}"})


def test_a_worker_killed_in_mid_shard_loses_none_of_its_checkpoints(cluster, project, tmp_path):
    cluster.client.run(chores.die_after_images, 3, str(tmp_path / "died"))

    _, heard = build_on(cluster, project, checkpoint_seconds=0)

    assert sum(process.poll() is not None for process in cluster.workers.values()) == 1
    assert any("has gone. Its task goes to another" in note for note in heard.notes)
    assert heard.positions["encoded_cache"].done <= 24
    assert_like_a_local_build(project)


def test_device_tasks_keep_their_order_and_let_a_cpu_task_past(cluster, project):
    cluster.kill("b" if "b" in cluster.workers else "a")
    with pool_on(cluster, project) as pool:
        encodes = [pool.submit(chores.clock, 0.2, on_device=True) for _ in range(4)]
        assembly = pool.submit(chores.clock)
        starts = [future.result() for future in encodes]
        assert starts == sorted(starts)
        assert assembly.result() < starts[2]


def test_no_gpu_worker_is_an_error_after_the_timeout(empty, project):
    empty.add("cpu", gpu=False)
    with pool_on(empty, project, dask_timeout=1) as pool:
        assert pool.submit(chores.clock).result()
        with pytest.raises(WorkerError, match=r"lacked a fit worker with a GPU resource.*1 conn"):
            pool.submit(chores.clock, on_device=True).result()


def test_the_death_of_the_last_worker_is_an_error_after_the_timeout(empty, project):
    empty.add("only")
    with (
        pool_on(empty, project, dask_timeout=1) as pool,
        pytest.raises(WorkerError, match=r"lacked a fit worker \(0 connected"),
    ):
        pool.submit(chores.die).result()


def test_a_task_that_keeps_killing_workers_is_given_up(empty, project):
    empty.add("x", "y", "z")
    with (
        pool_on(empty, project) as pool,
        pytest.raises(WorkerError, match="3 workers died at one task"),
    ):
        pool.submit(chores.die).result()


def test_a_scheduler_that_dies_or_was_never_there_is_named(project, tmp_path):
    with closing(Cluster(tmp_path)) as doomed, pool_on(doomed, project, dask_timeout=3) as pool:
        future = pool.submit(chores.clock)
        doomed.client.close()
        doomed.scheduler.kill()
        with pytest.raises(WorkerError, match=f"{doomed.address} has gone"):
            future.result()
    with pytest.raises(WorkerError, match=f"No Dask scheduler answers at {doomed.address}"):
        project.build(dask_scheduler=doomed.address, dask_timeout=0.3)


def test_without_dask_the_extra_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(SettingsError, match=r"mm-assets\[dask\]"):
        project.build(dask_scheduler=f"tcp://{HOST}:1")


def test_a_task_that_a_busy_worker_does_not_start_goes_to_another(cluster, project, tmp_path):
    with pool_on(cluster, project) as other_build:
        other_build.submit(chores.until_cancelled, tmp_path, on_device=True)
        wait_until((tmp_path / "started").exists)
        project.store = project.folder / "second"
        with pool_on(cluster, project, dask_timeout=2) as pool:
            both = [pool.submit(chores.whereabouts, on_device=True) for _ in range(2)]
            assert len({future.result(60)[0] for future in both}) == 1
            # A task that was taken back must not also run once its first worker is free.
            wait_until(lambda: sum(map(len, cluster.client.processing().values())) == 1, 20)


def test_a_dagster_run_on_dask_has_metadata_and_ends_its_tasks_when_stopped(cluster, project):
    project.write(MAZE, [make_row(seed, size=(896, 896)) for seed in range(200, 260)])
    options = project.options(dask_scheduler=cluster.address, checkpoint_seconds=0)
    with subprocess.Popen(
        [*COMMAND, "build", *options],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        wait_until(lambda: any(project.store.glob("scratch/checkpoints/*/*")), 120)
        command.send_signal(signal.SIGINT)
    assert command.returncode == 130
    with pool_on(cluster, project) as pool:
        # Both workers are free again, long before they could have finished.
        free = [pool.submit(chores.whereabouts, on_device=True) for _ in range(2)]
        assert len({future.result(60)[0] for future in free}) == 2
    assert len(list(project.store.glob("scratch/checkpoints/*/*"))) < 60
    with open_instance(Store(project.store)) as instance:
        events = instance.fetch_materializations(dg.AssetKey("tokenized_rows"), 9).records
    shown = {event.partition_key: event.asset_materialization.metadata for event in events}
    assert (shown[MAZE]["accepted"].value, shown[CHESS_0]["accepted"].value) == (60, 4)
