import signal
import subprocess
import sys
import threading
from contextlib import closing

import psutil
import pytest

from mm_assets.errors import WorkerError
from mm_assets.pipeline.executors.process import WorkerProcess
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.worker import Cancelled, Worker
from mm_assets_tests.kit import chores
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.chores import Listener, pool_of, wait_until
from mm_assets_tests.kit.corpus import png


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_processes_report_and_are_replaced_and_end_with_their_pool(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise SystemExit('not the library')")
    monkeypatch.chdir(tmp_path)
    progress = Progress(heard := Listener())
    progress.start("stage", 10, "rows")
    with pool_of(Chats(tmp_path), progress, cpu_workers=2) as pool:
        pool.submit(chores.until, tmp_path / "never", on_device=True)
        pool.submit(chores.chatter, on_device=True).result()
        with pytest.raises(KeyError) as bug:
            pool.submit(chores.fail, on_device=True).result()
        with pytest.raises(WorkerError, match=r"died \(status -11\) 2 times at one task"):
            pool.submit(chores.crash, on_device=True).result()
        [running] = wait_until(lambda: chores.started_in(tmp_path))
    assert has_ended(running)
    progress.finish()
    assert heard.positions["stage"].done == 7
    assert heard.notes == ["halfway", *["The worker on cpu died (status -11)."] * 2]
    assert "chores.py" in bug.value.__notes__[0]


def test_a_cancelled_task_does_not_answer_for_the_next(tmp_path):
    cancellations = [Cancelled]

    def advance(count):
        if cancellations:
            raise cancellations.pop()

    worker = Worker(Inputs(Chats(tmp_path).resolved().settings), "run", advance)
    with closing(WorkerProcess(worker)) as process:
        with pytest.raises(Cancelled):
            process.run(chores.place)
        assert process.run(chores.chatter) is None


def test_processes_that_cannot_start_are_an_error(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(7)")
    monkeypatch.syspath_prepend(tmp_path)
    with (
        pool_of(Chats(tmp_path), cpu_workers=2) as pool,
        pytest.raises(WorkerError, match=r"died \(status 7\)"),
    ):
        pool.submit(chores.place, on_device=True).result()


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_a_script_needs_no_main_guard_and_leaves_no_process(tmp_path, ending):
    (script := tmp_path / "script.py").write_text(f"""
import signal, sys
sys.path[:] = {sys.path!r}
from mm_assets_tests.kit import chats, chores
signal.signal(signal.SIGINT, signal.default_int_handler)
print("once", flush=True)
with chores.pool_of(chats.Chats("."), cpu_workers=2) as pool:
    [pool.submit(chores.until, "never", on_device=True) for _ in range(3)][0].result()
""")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, script], cwd=tmp_path, text=True, **pipes) as build:
        try:
            wait_until(lambda: len(chores.started_in(tmp_path)) == 2)
            children = psutil.Process(build.pid).children(recursive=True)
        finally:
            build.send_signal(ending)
        assert build.communicate(timeout=60)[0].splitlines().count("once") == 1
    assert len(children) == 2
    wait_until(lambda: all(has_ended(child.pid) for child in children))


def test_two_workers_share_one_partition_and_one_that_is_killed_is_replaced(tmp_path, monkeypatch):
    project = Chats(tmp_path)
    for number in range(4, 24):
        (project.source / f"{number}.png").write_bytes(png(number))
    project.write("rows.jsonl", [said("<image>?", "So.", image=f"{n}.png") for n in range(24)])
    settings = {"precision": "float32", "max_vision_patch_tokens": 1, "checkpoint_seconds": 0}
    expected = project.build(store=tmp_path / "alone", **settings)["release"]
    before, workers, advance = set(psutil.Process().children()), [], Progress.advance
    looking = threading.Lock()  # Both workers may report at once.

    def kill_one(progress, count):
        with looking:
            if count and not workers:
                workers.extend(set(psutil.Process().children()) - before)
                for worker in workers[:1]:
                    worker.kill()
        advance(progress, count)

    monkeypatch.setattr(Progress, "advance", kill_one)
    result = project.build(cpu_workers=2, **settings)
    assert (result["release"], result["images_encoded"], len(workers)) == (expected, 24, 2)
    assert set(psutil.Process().children()) <= before
