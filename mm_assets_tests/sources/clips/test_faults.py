"""A clip that fails late, or takes its decoder with it, costs its own rows and no others."""

import io
import shutil

import pytest

from mm_assets.conversation import Media
from mm_assets.errors import ShardError, WorkerError
from mm_assets.lineage.audit import audit
from mm_assets.settings import Settings
from mm_assets.sources.clips import kind, process
from mm_assets_tests.kit.chats import Chats
from mm_assets_tests.kit.clips import asked, numbers_of, spoil, write_clip
from mm_assets_tests.kit.corpus import write_rows
from mm_assets_tests.kit.validation import reasons, results

CRASH, HANG = "os.kill(os.getpid(), signal.SIGSEGV)", "time.sleep(600)"
_FAULTY = """
import os, resource, signal, time
from mm_assets.sources.clips import decoding, process
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A test run in the background may ignore it.
sound = decoding.{function}
def faulty(file, *arguments):
    for number, result in enumerate(sound(file, *arguments)):
        if file.seek(0, 2) == {size} and number == {at}:
            {fault}
        yield result
decoding.{function} = faulty
process.serve()
"""


@pytest.fixture
def failing(monkeypatch):
    """Gives the real decoder a fault, which it meets in one file."""

    def on(path, fault, function="survey", at=0):
        filled = {"size": path.stat().st_size, "fault": fault, "function": function, "at": at}
        monkeypatch.setattr(process, "_COMMAND", _FAULTY.format(**filled))
        process.end_idle()

    yield on
    process.end_idle()
    kind._remembered.clear()


def impatient(results):
    def hurried(decoder, *arguments):
        decoder._channel.wait_at_most(1)
        return results(decoder, *arguments)

    return hurried


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (CRASH, "crashes on it (Segmentation fault"),
        ("raise KeyError(7)", "crashes on it (KeyError(7))"),
        (HANG, "hangs on it"),
        ("while True: file.raw.seek(0); file.raw.read(1)", "hangs on it"),
    ],
)
def test_a_decoder_that_fails_costs_one_row(tmp_path, failing, monkeypatch, fault, said):
    failing(write_clip(tmp_path / "bad.mp4", 9, seed=71), fault)
    write_clip(tmp_path / "good.mp4", 20, seed=71)
    (good,) = results(write_rows(tmp_path / "rows.jsonl", [asked("good.mp4")]))
    monkeypatch.setattr(process, "PATIENCE", 0.3 if "hangs" in said else 30)
    if fault == HANG:  # Only once a decoder has started, which may take longer.
        monkeypatch.setattr(process._Decoder, "results", impatient(process._Decoder.results))
    found = results(write_rows(tmp_path / "rows.jsonl", [asked("good.mp4"), asked("bad.mp4")]))
    assert (found[0], reasons(found)) == (good, [None, "undecodable_video"])
    assert f"video_0: the decoder {said}" in found[1].detail


@pytest.mark.parametrize(
    ("fault", "error", "said"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", ShardError, "Memory ran out at rows.jsonl, row 0"),
        ("os.kill(os.getpid(), signal.SIGTERM)", WorkerError, "ended twice"),
        ("raise OSError(24, 'Too many open files')", WorkerError, "Too many open files"),
        (
            "resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)); bytearray(2**30)",
            ShardError,
            "Memory ran out",
        ),
    ],
)
def test_a_fault_of_the_machine_is_no_reject(tmp_path, failing, fault, error, said):
    failing(write_clip(tmp_path / "a.mp4", 9, seed=72), fault)
    rows = write_rows(tmp_path / "rows.jsonl", [asked("a.mp4")])
    with pytest.raises(error, match=said):
        results(rows)
    failing(rows, fault)
    assert reasons(results(rows)) == [None]


def test_a_decoder_that_is_kept_waiting_does_not_hang(tmp_path, failing, monkeypatch):
    failing(write_clip(tmp_path / "a.mp4", 9, seed=73), "time.sleep(0.6)")
    monkeypatch.setattr(process, "PATIENCE", 0.5)
    assert reasons(results(write_rows(tmp_path / "rows.jsonl", [asked("a.mp4")]))) == [None]


def test_a_decoder_that_is_killed_once_costs_nothing(tmp_path, failing):
    path, mark = write_clip(tmp_path / "a.mp4"), str(tmp_path / "killed")
    once = f"os.path.exists({mark!r}) or (os.mkdir({mark!r}), os.kill(os.getpid(), 9))"
    failing(path, once, "pictures", at=2)
    with kind.load(io.BytesIO(path.read_bytes()), {"frames": [1, 5, 20, 30]}) as frames:
        assert numbers_of(frames) == [1, 5, 20, 30]
    assert (tmp_path / "killed").exists()


def test_frames_that_are_left_untaken_do_not_reach_the_next_clip(tmp_path):
    file = io.BytesIO(write_clip(tmp_path / "a.mp4").read_bytes())
    for first in (0, 20):
        with kind.load(file, {"frames": range(first, 40)}) as frames:
            assert numbers_of([next(frames)]) == [first]


def test_a_decoder_that_cannot_start_is_no_fault_of_the_clip(monkeypatch):
    process.end_idle()
    blocked = f"import sys; sys.modules['av'] = None; {process._COMMAND}"
    monkeypatch.setattr(process, "_COMMAND", blocked)
    with pytest.raises(WorkerError, match="pip install av"):
        kind.describe(io.BytesIO(b"never looked at"), Media(""), Settings())


def test_a_failure_in_chosen_frames_is_a_reject_of_the_same_build(tmp_path, tiny, failing):
    chats = Chats(tmp_path, tiny("qwen3_vl"))
    for seed, name in enumerate(("good", "spoilt", "fatal")):
        write_clip(chats.source / f"{name}.mp4", 40 + seed, seed=seed)
    spoil(chats.source / "spoilt.mp4", keyframe=2)
    failing(chats.source / "fatal.mp4", CRASH, "pictures", at=1)
    early = asked("spoilt.mp4", "And early on?", video_end=2)
    chats.write("a.jsonl", [asked("spoilt.mp4"), asked("good.mp4"), asked("fatal.mp4"), early])
    chats.write("b.jsonl", [asked("spoilt.mp4", "Again?"), asked("good.mp4", "Again?")])

    cache = chats.cache()
    first, rejects = chats.result, cache.rejects
    assert (first["rows"], first["rejected"], first["videos_encoded"]) == (3, 3, 2)
    assert list(zip(rejects["shard"], rejects["row"], strict=True)) == [
        ("a.jsonl", 0),
        ("a.jsonl", 2),
        ("b.jsonl", 0),
    ]
    assert set(rejects["reason"]) == {"undecodable_video"}
    assert "damaged at about 2." in rejects["detail"][0]
    assert "Segmentation fault" in rejects["detail"][1]
    assert audit(str(chats.store), deep=True).passed
    assert chats.build()["run_id"] is None

    shutil.rmtree(chats.store / "scratch")
    # As a run of Dagster for one partition does.
    alone = chats.run_steps("encoded_cache", ["b.jsonl"]).partitions["b.jsonl"].receipts
    assert alone["tokenized_rows"].summary["reasons"] == {"undecodable_video": 1}
    again = chats.build()
    assert (again["release"], again["videos_encoded"]) == (first["release"], 0)

    write_clip(chats.source / "spoilt.mp4", 41, seed=1)
    assert chats.build()["rejected"] == 1


@pytest.mark.slow
def test_a_late_reject_is_kept_in_a_bucket(tmp_path, tiny, s3_url):
    chats = Chats(tmp_path, tiny("qwen3_vl"))
    write_clip(chats.source / "good.mp4")
    spoil(write_clip(chats.source / "spoilt.mp4", seed=1), keyframe=2)
    chats.write("a.jsonl", [asked("spoilt.mp4"), asked("good.mp4")])
    first = chats.build(store=s3_url)
    assert (first["rows"], first["rejected"], first["videos_encoded"]) == (1, 1, 1)
    assert chats.build(store=s3_url)["run_id"] is None
