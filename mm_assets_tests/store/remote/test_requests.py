"""How many requests a bucket gets, and what happens when it fails or hangs."""

import json
import re
import signal
import subprocess
from collections import Counter

import pytest
import s3fs

from mm_assets import open_cache
from mm_assets.pipeline.build import Build
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.project import MAZE, command_after
from mm_assets_tests.kit.stores import file_of

# Holds the build between two steps, and tells when a request of the next has gone unanswered.
HELD_BEFORE_TOKENIZING = """
import threading, time
from mm_assets.io.retries import longest_wait
from mm_assets.pipeline.progress import Progress

def tell():
    while longest_wait() < 1:
        time.sleep(0.05)
    print("Unanswered.", file=sys.stderr, flush=True)

def held(progress, stage, *more, start=Progress.start):
    if stage == "tokenized_rows":
        print("Held.", file=sys.stderr, flush=True)
        input()
        threading.Thread(target=tell, daemon=True).start()
    start(progress, stage, *more)

Progress.start = held
"""


@pytest.fixture
def requests(monkeypatch):
    made, call = [], s3fs.S3FileSystem._call_s3

    async def counted(self, method, *arguments, **named):
        made.append((method, named.get("Key", "")))
        return await call(self, method, *arguments, **named)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    return made


@pytest.mark.slow
def test_requests_follow_files_and_not_pictures_and_a_plan_asks_of_none(
    project, s3_url, s3_server, new_machine, requests
):
    project.store = s3_url
    project.write(MAZE, [make_row(seed) for seed in range(100, 130)])
    release = project.build()["release"]
    segment = re.compile(r"(?<!findings)/data/encoded_cache/[0-9a-f]{64}\.safetensors")
    moved = Counter(m for m, key in requests if segment.search(key) and m != "head_object")
    assert moved == {"put_object": 3}

    new_machine()
    requests.clear()
    with Build(project.resolved(), "again") as build:
        assert build.plan().release.release == release
    of_partitions = ("/validated_rows/", "/tokenized_rows/", "/encoded_cache/")
    assert not [key for _, key in requests if any(stage in key for stage in of_partitions)]

    hit = f"{s3_url}/{file_of(project, 'codes').name}"
    s3_server.files().pipe(hit, s3_server.files().cat(hit)[:-1] + b"?")
    with Build(project.resolved(), "damaged") as build:
        assert len(build.plan().stale) == 1
    assert project.build()["release"] == release
    assert len(list(open_cache(s3_url))) == 38


@pytest.mark.slow
@pytest.mark.parametrize("listens", [True, False], ids=["terminal", "a tee that Ctrl-C ends"])
def test_ctrl_c_is_answered_and_ends_a_build_whose_server_hangs(
    project, s3_url, s3_server, listens
):
    project.store = s3_url
    command = [*command_after(HELD_BEFORE_TOKENIZING), "build", "--json", *project.options()]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as build:
        try:
            assert "Held.\n" in build.stderr
            with s3_server.hanging():
                print(file=build.stdin, flush=True)
                assert "Unanswered.\n" in build.stderr
                if not listens:
                    build.stderr.close()
                build.send_signal(signal.SIGINT)
                assert not listens or "Stopping.\n" in build.stderr
                assert build.wait(30) == 130
            assert not listens or json.load(build.stdout)["error"].startswith("Interrupted")
        finally:
            build.kill()
