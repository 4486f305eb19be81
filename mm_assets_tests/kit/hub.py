"""A stand-in for the Hugging Face Hub on loopback, serving folders as commits of one model."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

REPOSITORY = "someone/model"


class Hub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits: dict[str, Path] = {}
        self.names: dict[str, str] = {}
        self.requests: list[str] = []
        self.downloads: list[str] = []
        """Files that were sent whole."""
        self.limits: list[dict[str, str] | None] = []
        """One for each coming request: the headers of a 429, or None to answer it."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder: Path, name: str = "main") -> str:
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits[commit], self.names[name] = folder, commit
        return commit

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        self.server.requests.append(self.path)
        if self.server.limits and (limit := self.server.limits.pop(0)) is not None:
            return self._send(429, limit)
        route = self.path.partition("?")[0]
        info = re.fullmatch(f"/api/models/{REPOSITORY}(?:/revision/(.+))?", route)
        file = re.fullmatch(f"/{REPOSITORY}/resolve/([^/]+)/(.+)", route)
        if not (match := info or file):
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        commit = self.server.names.get(match[1] or "main", match[1])
        if (folder := self.server.commits.get(commit)) is None:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if info:
            files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*.*")]
            body = {"id": REPOSITORY, "sha": commit, "siblings": files}
            return self._send(200, {}, json.dumps(body).encode())
        data = (folder / match[2]).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, headers, data[int(span[1]) : int(span[2]) + 1])
        if self.command == "GET":
            self.server.downloads.append(match[2])
        return self._send(200, headers, data)

    do_HEAD = do_GET

    def _send(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments) -> None:
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A running stand-in, which this process takes for the Hub."""
    server = Hub()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    yield server
    server.close()
