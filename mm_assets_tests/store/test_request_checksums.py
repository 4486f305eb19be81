"""GCS's S3 interface refuses a write that carries one of the newer checksums of AWS."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mm_assets.errors import StoreError
from mm_assets.io.s3 import open_bucket
from mm_assets_tests.kit.s3 import ACCESS_KEY, HOST, SECRET_KEY


class _LikeGCS(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        refused = self.command == "PUT" and any("checksum" in n.lower() for n in self.headers)
        if self.command == "PUT" and not refused:
            self.server.written[self.path] = body
        self.send_response(403 if refused else 200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_PUT

    def log_message(self, *arguments):
        """Keeps standard error quiet."""


@pytest.fixture
def written(monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    server = ThreadingHTTPServer((HOST, 0), _LikeGCS)
    server.written = {}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{server.server_port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    s3fs.S3FileSystem.clear_instance_cache()
    yield server.written
    s3fs.S3FileSystem.clear_instance_cache()
    server.shutdown()
    server.server_close()


def test_writes_carry_no_checksum_unless_the_environment_asks_for_one(written, monkeypatch):
    open_bucket("s3://bucket/store").write("name", b"bytes")
    assert written == {"/bucket/store/name": b"bytes"}
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    with pytest.raises(StoreError, match="refused writing"):
        open_bucket("s3://bucket/store").write("name", b"bytes")
