"""How many requests a bucket gets, and what happens when it fails or hangs."""

import json
import os
import signal
import subprocess
import time
from collections import Counter

import pytest
import s3fs

from mm_assets import open_cache
from mm_assets.io import s3
from mm_assets.pipeline.build import Build
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.project import COMMAND, MAZE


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
    reads = Counter(key for method, key in requests if method == "get_object")
    assert 0 < max(count for key, count in reads.items() if "/checkpoints/" in key) <= 5

    new_machine()
    requests.clear()
    with Build(project.resolved(), "again") as build:
        assert build.plan().release.release == release
    of_partitions = ("/validated_rows/", "/tokenized_rows/", "/encoded_cache/")
    assert not [key for _, key in requests if any(stage in key for stage in of_partitions)]

    pack = s3_server.files().glob(f"{s3_url}/data/encoded_cache/*")[0]
    s3_server.files().pipe(pack, s3_server.files().cat(pack)[:-1] + b"?")
    with Build(project.resolved(), "damaged") as build:
        assert len(build.plan().stale) == 1
    assert project.build()["release"] == release
    assert len(list(open_cache(s3_url))) == 38


@pytest.mark.parametrize("failing", ["upload_part", "complete_multipart_upload"])
def test_a_request_of_a_large_upload_that_loses_its_answer_is_retried_alone(
    s3_url, tmp_path, monkeypatch, failing
):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    (path := tmp_path / "large").write_bytes(data := os.urandom(11 << 20))
    call, sent = s3.S3Bucket._call, Counter()

    def forgetful(self, method, name, **more):
        sent[method, more.get("PartNumber")] += 1
        answer = call(self, method, name, **more)
        if method == failing and more.get("PartNumber", 2) == 2 and 2 not in sent.values():
            raise ConnectionError("lost")
        return answer

    bucket = s3.S3Bucket(s3_url)
    bucket.write("first", b"")
    monkeypatch.setattr(s3.S3Bucket, "_call", forgetful)
    bucket.upload("large", path, "digest")

    assert [sent["upload_part", n] for n in (1, 2, 3)] == [1, 1 + (failing == "upload_part"), 1]
    assert (bucket.read("large"), bucket.marked_state("large").sha256) == (data, "digest")


@pytest.mark.slow
@pytest.mark.parametrize("listens", [True, False], ids=["terminal", "a tee that Ctrl-C ends"])
def test_ctrl_c_is_answered_and_ends_a_build_whose_server_hangs(
    project, s3_url, s3_server, listens
):
    project.store = s3_url
    project.write(MAZE, [make_row(seed) for seed in range(100, 160)])
    command = list(map(str, [*COMMAND, "build", "--json", *project.options()]))
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as build:
        try:
            assert any("validated_rows" in line for line in build.stderr)
            with s3_server.hanging():
                time.sleep(2)  # Until it waits for the server, and so prints nothing more.
                if not listens:
                    build.stderr.close()
                build.send_signal(signal.SIGINT)
                assert not listens or "Stopping.\n" in build.stderr
                assert build.wait(30) == 130
            assert not listens or json.load(build.stdout)["error"].startswith("Interrupted")
        finally:
            build.kill()
