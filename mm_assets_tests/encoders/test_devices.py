import stat
import subprocess
import sys
import tempfile
import threading
from types import SimpleNamespace

import pytest
import torch

from mm_assets.encoders.running.devices import (
    attention_without_plans,
    lease,
    resolve_devices,
    working_precision,
)
from mm_assets.errors import WorkerError
from mm_assets.pipeline.progress import Progress
from mm_assets.settings import Settings
from mm_assets_tests.kit import chores
from mm_assets_tests.kit.chats import Chats


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Pretends that PyTorch sees GPUs with these ids, and keeps the locks to the test."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def install(*gpus, mps=False, generation=9):
        def properties(device):
            return SimpleNamespace(uuid=gpus[torch.device(device).index])

        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some GPU")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)

    return install


@pytest.mark.parametrize(
    ("gpus", "mps", "device", "workers"),
    [
        ("ab", False, "auto", ["cuda:0", "cuda:1"]),
        ("ab", False, "cuda", ["cuda:0", "cuda:1"]),
        ("ab", False, "cuda:1", ["cuda:1"]),
        ("ab", False, "cpu", ["cpu"] * 3),
        ("", True, "auto", ["mps"]),
        ("", True, "mps", ["mps"]),
        ("", False, "auto", ["cpu"] * 3),
    ],
)
def test_each_worker_gets_a_device(machine, gpus, mps, device, workers):
    machine(*gpus, mps=mps)
    assert resolve_devices(Settings(device=device, cpu_workers=3)) == workers


@pytest.mark.parametrize(
    ("gpus", "device", "message"),
    [
        ("", "cuda", "no CUDA devices with CUDA_VISIBLE_DEVICES='7'"),
        ("a", "cuda:1", "finds 1 CUDA device with"),
        ("a", "mps", "no Apple GPU"),
    ],
)
def test_a_device_that_is_asked_for_and_absent_is_an_error(
    machine, monkeypatch, gpus, device, message
):
    machine(*gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(WorkerError, match=message):
        resolve_devices(Settings(device=device))


def test_a_gpu_is_leased_by_its_identity_whatever_its_number(machine):
    waiting, leased = threading.Event(), threading.Event()

    def other_build():
        with lease(["cuda:0"], lambda _: waiting.set()):
            leased.set()

    machine("a", "b")
    with lease(["cuda:1"], pytest.fail):
        machine("b")
        other = threading.Thread(target=other_build)
        other.start()
        assert waiting.wait(30)
        assert not leased.is_set()
    other.join()
    assert leased.is_set()


def test_other_gpus_and_the_cpu_need_no_wait_and_any_user_may_lock(machine, tmp_path):
    machine("a", "b")
    waits = []
    with (
        lease(["cuda:0"], waits.append),
        lease(["cuda:1"], waits.append),
        lease(["cpu"], waits.append),
        lease(["cpu"], waits.append),
    ):
        modes = [stat.S_IMODE(path.stat().st_mode) for path in sorted(tmp_path.rglob("*"))]
    assert not waits
    assert modes == [0o777, 0o666, 0o666]


def test_a_build_uses_the_free_gpu_and_does_not_wait_for_the_other(machine, tmp_path):
    machine("a", "b")
    progress = Progress(heard := chores.Listener())
    with (
        lease(["cuda:0"], pytest.fail),
        chores.pool_of(Chats(tmp_path), progress, device="cuda") as pool,
    ):
        futures = [pool.submit(chores.place, on_device=True) for _ in range(4)]
        [(_, device)] = {future.result() for future in futures}
        chores.wait_until(lambda: progress.tick() or heard.notes)
    assert device == "cuda:1"
    assert "which another build holds" in heard.notes[0]
    with lease(["cuda:1"], pytest.fail):
        pass


def test_a_killed_holder_frees_its_device(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = (
        "from mm_assets.encoders.running.devices import lease\n"
        "with lease(['mps'], print): print('held', flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as holder:
        assert holder.stdout.readline() == "held\n"
        with lease(["mps"], lambda _: holder.kill()):
            assert holder.wait(30) < 0


def test_a_lock_folder_that_cannot_be_used_is_a_worker_error(machine, tmp_path):
    (tmp_path / "mm-assets-devices").write_text("in the way")
    with pytest.raises(WorkerError, match="Cannot lease mps"), lease(["mps"], pytest.fail):
        pass


def test_a_gpu_convolves_in_full_float32_only_while_it_encodes():
    with attention_without_plans("cuda:0"):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.allow_tf32


def test_emulated_bfloat16_gives_way_to_float32(machine, monkeypatch):
    machine("a", generation=7)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": False})
    assert {working_precision(device, "bfloat16") for device in ("cpu", "cuda:0")} == {"float32"}


def test_native_bfloat16_is_used_if_it_is_asked_for(machine, monkeypatch):
    machine("a", generation=8)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    for device in ("cpu", "cuda:0"):
        assert [working_precision(device, p) for p in ("bfloat16", "float32")] == [
            "bfloat16",
            "float32",
        ]
