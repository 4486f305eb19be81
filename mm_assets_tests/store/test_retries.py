"""The real clients, against a server on loopback that answers as it is told to."""

import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from mm_assets.errors import StoreError
from mm_assets.io import retries
from mm_assets.io.s3 import S3Bucket, open_bucket
from mm_assets_tests.kit.s3 import ACCESS_KEY, HOST, environment_for

URL = "s3://bucket/store"


class _Scripted(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.headers)
        status, code, wait = self.server.script.pop(0) if self.server.script else (200, "", 0)
        self.close_connection = True
        if code == "closed":
            return
        echo = f"{ACCESS_KEY} https://me:secret@host/key?Signature=secret"
        body = f"<Error><Code>{code}</Code><Message>{echo}</Message></Error>".encode()
        body = body if status != 200 else b"data" if self.command == "GET" else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) + (code == "cut")))
        self.send_header("Retry-After", str(wait))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_GET

    def log_message(self, *arguments):
        """Keeps standard error quiet."""


@pytest.fixture(scope="module")
def running():
    s3fs = pytest.importorskip("s3fs")
    with ThreadingHTTPServer((HOST, 0), _Scripted) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.url = f"http://{HOST}:{server.server_port}"
        for name in ("AWS_PROFILE", "AWS_REQUEST_CHECKSUM_CALCULATION"):
            patch.delenv(name, raising=False)
        for name, value in environment_for(server.url).items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
        s3fs.S3FileSystem.clear_instance_cache()
        server.shutdown()


@pytest.fixture
def server(running, monkeypatch):
    """Each entry of its `script` is a status, an S3 code or a mishap, and a Retry-After."""
    running.script, running.requests, running.pauses = [], [], []
    clock = SimpleNamespace(sleep=running.pauses.append, monotonic=time.monotonic)
    monkeypatch.setattr(retries, "time", clock)
    return running


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_broken_connections_and_passing_faults_are_tried_again(server, scheme):
    server.script = [(503, "SlowDown", 0), (200, "cut", 0), (500, "InternalError", 0)]
    # aiohttp itself asks once more when a connection closes.
    server.script += [(200, "closed", 0)] * 2
    assert open_bucket(URL if scheme == "s3" else server.url).read("name") == b"data"
    assert len(server.requests) == 6


@pytest.mark.parametrize(
    ("status", "code", "error"),
    [(404, "NoSuchKey", FileNotFoundError), (403, "AccessDenied", StoreError)],
)
def test_an_answer_that_will_not_change_is_not_asked_for_again(server, status, code, error):
    server.script = [(status, code, 0)]
    with pytest.raises(error):
        open_bucket(URL).read("name")
    assert server.pauses == []


def test_a_bucket_that_asks_for_a_longer_pause_gets_up_to_a_minute(server):
    server.script = [(429, "Throttling", 20), (429, "Throttling", 9000)]
    assert open_bucket(URL).read("name") == b"data"
    assert server.pauses == [20, 60]


def test_retries_end_after_a_minute_and_show_no_secret(server, caplog):
    server.script = [(500, "InternalError", 0)] * 100
    with pytest.raises(StoreError, match="Failed in reading s3://bucket/store/name") as failure:
        open_bucket(URL).read("name")
    assert len(server.requests) == 9
    assert sum(server.pauses) == pytest.approx(60.75, rel=0.2)
    for shown in (caplog.text, str(failure.value)):
        assert "*** https://host/key" in shown
        assert "secret" not in shown


def test_a_write_to_a_server_that_hangs_ends(server, monkeypatch):
    monkeypatch.setattr(S3Bucket, "_time_to_send", lambda *_: 0.05)
    with socket.create_server((HOST, 0)) as deaf:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://{HOST}:{deaf.getsockname()[1]}")
        try:
            with pytest.raises(StoreError, match="Failed in writing"):
                S3Bucket(URL, patient=False).write("name", b"bytes")
        finally:
            pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()


def test_a_guard_is_asked_before_each_attempt(server):
    def guard():
        if server.requests:
            raise StoreError("The lease is lost.")

    server.script = [(500, "InternalError", 0)]
    with pytest.raises(StoreError, match="lease is lost"):
        open_bucket(URL).write("name", b"", guard)
    assert len(server.requests) == 1


@pytest.mark.parametrize(("status", "said"), [(200, "ignores"), (501, "does not implement")])
def test_a_server_without_conditional_writes_is_refused(server, status, said):
    server.script = [(status, "NotImplemented", 0)]
    with pytest.raises(StoreError, match=f"not built in: its server {said} If-None-Match"):
        open_bucket(URL).swap("current", None, b"new")


def test_writes_carry_no_checksum_unless_the_environment_asks_for_one(
    server, monkeypatch, tmp_path
):
    """GCS's S3 interface refuses a write that carries one of the newer checksums of AWS."""
    (path := tmp_path / "file").write_bytes(b"bytes")
    open_bucket(URL).write("name", b"bytes")
    open_bucket(URL).upload("name", path, "digest")
    assert server.requests[1]["X-Amz-Content-SHA256"] == "UNSIGNED-PAYLOAD"
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    open_bucket(URL).write("name", b"bytes")
    carried = [any("checksum" in name.lower() for name in one) for one in server.requests]
    assert carried == [False, False, True]
