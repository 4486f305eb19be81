import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import threading
import time
from functools import partial

import pytest

from mm_assets import open_cache
from mm_assets.errors import StoreError
from mm_assets.graph import run_steps
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.progress import Progress
from mm_assets.store.features import segment_indexes
from mm_assets.store.last_build import resume_settings
from mm_assets.store.store import Store
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.crashes import DISK_FULL, build_with_fault
from mm_assets_tests.kit.edits import assert_same_samples
from mm_assets_tests.kit.project import COMMAND, MAZE, command_after

pytestmark = pytest.mark.slow


def saves(project):
    return list(project.store.glob("scratch/chunks/*/*"))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def add_a_long_shard(project, rows=60):
    project.write(MAZE, [make_row(seed, size=(448, 448)) for seed in range(200, 200 + rows)])


@pytest.mark.parametrize(
    ("fault", "status", "stride"), [("kill", -signal.SIGKILL, 2), ("full", DISK_FULL, 5)]
)
def test_a_fault_at_any_write_leaves_a_release_that_reads_and_a_store_that_builds(
    project, fault, status, stride
):
    old = project.build()["release"]
    before = shutil.copytree(project.store, project.folder / "before")
    project.write(MAZE, [*project.rows[MAZE], make_row(40)])
    project.build()
    wanted = open_cache(shutil.copytree(project.store, project.folder / "after"))

    for at in itertools.count(1, stride):
        shutil.rmtree(project.store)
        shutil.copytree(before, project.store)
        ending = build_with_fault(project, fault, at)
        survivor = open_cache(project.store)
        assert (survivor.release, len(list(survivor))) in ((old, 12), (wanted.release, 13))
        assert project.build(lock_timeout=0)["images_encoded"] <= 2
        assert_same_samples(open_cache(project.store), wanted)
        assert not list(project.store.glob("scratch/drafts/*"))
        if ending == 0:
            break
        assert ending == status
    assert at > 30


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_command_stopped_within_a_shard_keeps_what_it_encoded(project, stop, status):
    project.build()
    reader = open_cache(project.store)
    add_a_long_shard(project)
    command = command_after("from mm_assets_tests.kit import chores; chores.hold_model(after=100)")
    process = subprocess.Popen(
        [*command, "build", *project.options(checkpoint_seconds=0)],
        stderr=subprocess.PIPE,
        text=True,
    )
    wait_for(lambda: len(saves(project)) >= 3)
    process.send_signal(stop)
    errors = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in errors) == (status, False), errors

    saved = sum(map(len, segment_indexes(Store(project.store), "encoded_cache"))) - 24
    assert 3 <= saved < 120
    assert project.build(lock_timeout=0)["images_encoded"] == 120 - saved
    assert saves(project) == []
    assert len(list(reader)) == 12


def test_a_disk_that_really_fills_gives_one_message_and_a_later_build_finishes(project):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a private mount namespace, for a tiny file system")
    add_a_long_shard(project, rows=30)
    project.store.mkdir()
    store, build = shlex.quote(str(project.store)), shlex.join([*COMMAND, "build", "--json"])
    build += " " + shlex.join(project.options(checkpoint_seconds=0))
    script = (
        f"mount -t tmpfs -o size=2500k none {store} && {build} > full.json; "
        f"mount -o remount,size=50m {store} && {build} > roomy.json"
    )
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert "Free some space" in json.loads((project.folder / "full.json").read_text())["error"]
    assert json.loads((project.folder / "roomy.json").read_text())["images_encoded"] < 76


def test_a_second_build_says_who_holds_the_store_and_can_wait_for_it(project):
    class Notes(list):
        note = list.append

        def show(self, position):
            pass

    notes, releases = Notes(), []

    def second():
        outdated = project.resolved(answer_format="{answer}")
        resume = partial(resume_settings, {"store": str(project.store)})
        with Build(outdated, "second", Progress(notes), resume) as build:
            list(run_steps(build))
            releases.append(build.release.release)

    with Build(project.resolved(), "first") as first:
        with pytest.raises(StoreError, match=rf"held by run first \(process {os.getpid()} "):
            project.build(lock_timeout=0)
        waiter = threading.Thread(target=second)
        waiter.start()
        assert "held by run first" in wait_for(lambda: notes)[0]
        list(run_steps(first))
        releases.append(first.release.release)
    waiter.join()
    assert releases[0] == releases[1]
