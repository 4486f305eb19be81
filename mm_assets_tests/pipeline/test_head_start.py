"""A first build validates in a second process while it opens the model."""

import gc
import time

import psutil
import pytest

from mm_assets import open_cache
from mm_assets.errors import ModelError, WorkerError
from mm_assets.pipeline import head_start
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.steps import validated_rows
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import Chats, said


def with_pictures(folder):
    chats = Chats(folder)
    rows = [said("<image>What?", f"Number {n}.", images=[f"{n}.png"]) for n in range(4)]
    chats.write("a.jsonl", rows)
    (chats.source / "3.png").write_bytes(b"no picture")
    return chats


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(head_start, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(head_start, "core_count", lambda: 2)


def test_the_release_is_the_same_and_this_process_validates_nothing(tmp_path, monkeypatch, request):
    plain = with_pictures(tmp_path / "plain").build()
    request.getfixturevalue("eager")
    monkeypatch.setattr(validated_rows, "write_rows", None)
    chats = with_pictures(tmp_path / "ahead")
    thresholds, result = gc.get_threshold(), chats.build()
    assert gc.get_threshold() == thresholds
    assert (result["release"], result["rejected"]) == (plain["release"], 1)
    assert len(open_cache(chats.store, split="all")) == 3


def test_the_stage_takes_the_partitions_that_are_left(tmp_path, monkeypatch, request):
    def with_partitions(name):
        return Chats(tmp_path / name).write("a.jsonl", [said(f"{n}?", "So.") for n in range(60)])

    plain = with_partitions("plain").build(partition_rows=5)
    request.getfixturevalue("eager")
    monkeypatch.setattr(head_start, "ROWS_PER_PROCESS", 60)
    here, write = [], validated_rows.write_rows
    monkeypatch.setattr(validated_rows, "write_rows", lambda *a: here.append(1) or write(*a))
    result = with_partitions("ahead").build(partition_rows=5)
    assert result["release"] == plain["release"]
    assert len(here) < result["partitions_built"] == result["partitions"]


def slow(worker, partition):
    time.sleep(120)
    raise AssertionError("The build waited for its rows.")


@pytest.mark.parametrize("error", [WorkerError, KeyboardInterrupt])
def test_a_missing_device_or_ctrl_c_waits_for_no_row(tmp_path, monkeypatch, eager, error):
    def pressed(build):
        raise KeyboardInterrupt

    chats, before = with_pictures(tmp_path), psutil.Process().children()
    monkeypatch.setattr(head_start, "_validate", slow)
    if error is KeyboardInterrupt:
        monkeypatch.setattr(Build, "require_device", pressed)
    with pytest.raises(error):
        chats.build(device="cuda:99")
    assert set(psutil.Process().children()) <= set(before)
    assert Store(chats.store).files.lock_holder() is None


def test_a_bad_model_gets_its_own_error(tmp_path, eager):
    chats = with_pictures(tmp_path)
    chats.own_model()
    (chats.model / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ModelError, match="truncated"):
        chats.build()
    assert Store(chats.store).files.lock_holder() is None
