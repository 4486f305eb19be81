"""`build` in the places where people call it: a script, a notebook's kernel and `torchrun`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import mm_assets
from mm_assets.store.store import Store
from mm_assets_tests.kit.memory import seeds

pytestmark = pytest.mark.slow

SCRIPT = """
import gc, json, logging, os, random, signal, sys, threading
import datasets, numpy, psutil, torch
import rich.style  # Its import draws a random number.
from PIL import Image, ImageFile
from mm_assets_tests.kit.memory import build, row

def state():
    return {
        "threads": sorted(one.name for one in threading.enumerate()),
        "children": len(psutil.Process().children()),
        "signals": [repr(signal.getsignal(n)) for n in (signal.SIGINT, signal.SIGTERM)],
        "logging": [logging.root.level, repr(logging.root.handlers), logging.root.manager.disable],
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "torch": [torch.get_num_threads(), torch.is_grad_enabled(), str(torch.get_default_dtype())],
        "random": hash((random.getstate(), numpy.random.get_state()[1].tobytes())),
        "torch random": hash(torch.get_rng_state().numpy().tobytes()),
        "pillow": [Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES],
        "weights": sum(type(o) is torch.nn.Parameter and not o.is_meta for o in gc.get_objects()),
        "hooks": repr([sys.excepthook, sys.stdout, sys.stderr]),
    }

with open("started", "a") as file:
    file.write("x")
signal.signal(signal.SIGTERM, print)
ImageFile.LOAD_TRUNCATED_IMAGES = True
dataset = datasets.Dataset.from_list([row(seed) for seed in range(4)])
before = state()
result = build(dataset, cpu_workers=2)
print(json.dumps([result, before, state()]))
"""

RANKS = """
import json, os, pathlib
import torch.distributed as dist
from mm_assets_tests.kit.memory import build, row

rank = int(os.environ["RANK"])

def rows(start):
    yield from (row(start + n) for n in range(2))
    with open("read", "a") as file:
        file.write("x")

def failing():
    yield row(0)
    raise KeyError("mine")

def attempt(source):
    try:
        return build(source)
    except Exception as error:
        return repr(error)

told = [build(rows(0))]
dist.init_process_group("gloo")
told.append(build(rows(100)))
told += [attempt([rank]), attempt(failing()), attempt([row(rank)])]
dist.barrier()
if rank == 1:
    told.append(build(rows(200), store="alone"))
pathlib.Path(f"{rank}.json").write_text(json.dumps(told))
dist.destroy_process_group()
"""

# A tiny tower could be done before an interrupt arrives. This one works on until it is stopped.
ENDLESS_TOWER = """
import time
from unittest.mock import patch

def endless(worker, *_):
    while True:
        worker.advance(0)
        time.sleep(0.01)
        yield from ()

with patch("mm_assets.pipeline.executors.tasks._computed", endless):
    {call}
"""


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(mm_assets.__file__).parents[1]), os.pathsep)


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_script_needs_no_guard_and_is_left_as_it_was():
    Path("script.py").write_text(SCRIPT)
    first, before, after = json.loads(python("script.py"))
    assert (first["images_encoded"], Path("started").read_text()) == (4, "x")
    assert after == before
    again, *_ = json.loads(python("script.py"))
    assert (again["release"], again["run_id"]) == (first["release"], None)


def test_under_torchrun_one_rank_builds_and_all_get_its_result():
    Path("ranks.py").write_text(RANKS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    python("-m", "torch.distributed.run", "--nproc-per-node=2", *where, "ranks.py")
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    assert first[:3] == second[:3]
    assert (seeds(first[0]), seeds(first[1])) == ([0, 1], [100, 101])
    assert first[2].startswith("SourceError('Row 0 of train is a")
    own, heard = sorted([first[3], second[3]])
    assert own == "KeyError('mine')"
    assert heard.startswith("WorkerError(")
    assert own in heard
    (refusal,) = (one for one in (first[4], second[4]) if isinstance(one, str))
    assert "other rows than the rank that built" in refusal
    assert seeds(second[5]) == [200, 201]
    assert Path("read").read_text() == "xxx"


def test_a_notebook_shows_bars_and_a_result_and_survives_an_interrupt(monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", os.path.abspath("ipython"))
    manager, client = start_new_kernel(startup_timeout=200)
    printed = []

    def cell(code, interrupt_at=None):
        outputs = []

        def hear(message):
            nonlocal interrupt_at
            outputs.append(content := message["content"])
            printed.append(content.get("text", ""))
            if interrupt_at and interrupt_at in content.get("data", {}).get("text/plain", ""):
                interrupt_at = manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=hear, timeout=400)["content"]
        return reply.get("ename"), outputs

    try:
        cell("import itertools; from mm_assets_tests.kit.memory import build, row")
        error, outputs = cell("build(map(row, itertools.count()), quiet=False)", "rows so far")
        assert error == "KeyboardInterrupt"
        assert "<progress></progress>" in str(outputs)
        assert Store("cache").files.lock_holder() is None
        call = "build([row(seed) for seed in range(60)], quiet=False)"
        assert cell(ENDLESS_TOWER.format(call=call), "encoded_cache: 0/")[0] == "KeyboardInterrupt"
        assert Store("cache").files.lock_holder() is None
        error, outputs = cell(call)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert error is None
    *bars, result = (one for one in outputs if "data" in one)
    assert len({one["transient"]["display_id"] for one in bars}) == 1
    assert '<progress value="60" max="60">' in bars[-1]["data"]["text/html"]
    assert result["data"]["text/plain"].startswith("<BuildResult: release ")
    assert "is current" in "".join(printed)
    assert "RuntimeWarning" not in "".join(printed)
    assert seeds("cache") == list(range(60))
