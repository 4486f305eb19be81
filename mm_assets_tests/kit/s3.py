"""A real S3 server on loopback: SeaweedFS, with static keys and no telemetry.

Tests ask for `s3_url`, an empty prefix, and for `s3_server` to stop and start the server.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest

from mm_assets_tests.kit.servers import free_port

HOST = "127.0.0.1"
BUCKET = "mm-assets"
ACCESS_KEY = "MMASSETSTESTACCESSKEY"
SECRET_KEY = "mm-assets-test-secret-key"

_PORT_FLAGS = [
    f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def environment_for(endpoint):
    """What a process needs on top of its own environment to reach that server, and no other."""
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class S3Server:
    def __init__(self, program, folder):
        self._program = program
        self._folder = folder
        self._ports = {flag: free_port() for flag in _PORT_FLAGS}
        self._process = None
        self._ready = False
        self.endpoint = f"http://{HOST}:{self._ports['-s3.port']}"
        self.environment = environment_for(self.endpoint)
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        actions = ["Admin", "Read", "Write", "List", "Tagging"]
        identity = {"name": "tests", "credentials": keys, "actions": actions}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def files(self):
        """An s3fs file system for this server, which remembers no listing."""
        import s3fs

        return s3fs.S3FileSystem(
            key=ACCESS_KEY,
            secret=SECRET_KEY,
            endpoint_url=self.endpoint,
            client_kwargs={"region_name": "us-east-1"},
            use_listings_cache=False,
        )

    def start(self):
        """Returns once the server takes writes. It keeps its ports and data across a `stop`."""
        self.launch()
        if not self._ready:
            self._wait_for_writes()
            self._ready = True

    def launch(self):
        if self._process:
            return
        command = [
            *(self._program, "server", "-s3", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}"),
            *(f"{flag}={port}" for flag, port in self._ports.items()),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"),
            *("-volume.max=64", "-volume.minFreeSpace=64MiB", "-volume.preStopSeconds=0"),
            *("-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.iam=false"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        ]
        # One volume at a time, where the default makes seven.
        environment = {"HOME": str(self._folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                command, cwd=self._folder, env=environment, stdout=log, stderr=log
            )

    def stop(self):
        """Kills the server, as a crash would."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process, self._ready = None, False
            for port in self._ports.values():  # No flag moves these sockets.
                for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    leftover.unlink()

    @contextlib.contextmanager
    def hanging(self):
        """It takes connections, and answers none."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _wait_for_writes(self):
        deadline, failure = time.monotonic() + 120, None
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                socket.create_connection((HOST, self._ports["-s3.port"])).close()
                files = self.files()
                if not files.exists(BUCKET):
                    files.mkdir(BUCKET)
                # The first write makes a volume, after which a young master stalls for a while.
                for _ in range(2):
                    files.pipe(f"{BUCKET}/ready", os.urandom(4096))
                return
            except OSError as error:
                failure = error
                time.sleep(0.1)
        self.stop()
        log = (self._folder / "log").read_text(errors="replace")
        pytest.fail(f"SeaweedFS did not start: {failure}\n{log[-3000:]}")


@pytest.fixture(scope="session", autouse=True)
def s3_server(request, tmp_path_factory):
    """A new server takes no write for 15 seconds, which pass while other tests run."""
    wanted = any("s3_url" in item.fixturenames for item in request.session.items)
    program = shutil.which("weed")
    server = program and S3Server(program, tmp_path_factory.mktemp("seaweedfs"))
    if server and wanted:
        server.launch()
    yield server
    if server:
        server.stop()


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    """An empty prefix on the running server, within reach of this process and its children."""
    s3fs = pytest.importorskip("s3fs", reason="s3fs is not installed; it comes with mm-assets[s3]")
    if s3_server is None:
        pytest.skip("SeaweedFS's `weed` is not on PATH")
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.start()
    yield f"s3://{BUCKET}/{uuid.uuid4().hex}"
    # fsspec shares clients, and one made under another environment would keep its keys.
    if s3_server.environment.items() - os.environ.items():
        s3fs.S3FileSystem.clear_instance_cache()
