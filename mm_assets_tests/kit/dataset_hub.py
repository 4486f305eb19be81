"""A stand-in for the Hugging Face Hub on loopback: revisions, listings, range reads and uploads."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

PAGE = 2
SIGNATURE = "signature-of-a-download"


class StandInHub(ThreadingHTTPServer):
    """Files over 1,000 bytes are listed as LFS files. `endpoint` is for `HF_ENDPOINT`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.branches = {}
        self.requests = []
        self.bytes_sent = 0
        self.token = None
        """When set, every request to the Hub itself must carry it."""
        self.mishaps = []
        """Each spoils one download: an HTTP status, or `cut` for a connection that breaks."""
        self.limits = []
        """One for each coming request: the headers of a 429, or None to answer it."""

    def publish(self, repo, folder, branch="main"):
        """Commits the folder's files to the dataset, and returns the commit."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return self.commit(repo, files, branch)

    def commit(self, repo, files, branch):
        commit = hashlib.sha1(f"{repo}:{len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = files
        self.branches[repo, branch] = self.branches[repo, commit] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(url.path)
        if hub.limits and (limit := hub.limits.pop(0)) is not None:
            return self._send(429, **limit)
        parts = [unquote(part) for part in url.path.split("/")[1:]]
        if parts[0] == "download":
            return self._download(hub.commits[parts[1]]["/".join(parts[2:])])
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._send(401)
        owner, name, action, revision = parts[2:6] if parts[0] == "api" else parts[1:5]
        commit = hub.branches.get((f"{owner}/{name}", revision))
        if commit is None:
            return self._send(404)
        if action == "revision":
            return self._send(200, json.dumps({"sha": commit}).encode())
        if action == "tree":
            return self._tree(hub.commits[commit], url)
        path = url.path.split("/", 6)[6]
        return self._send(302, Location=f"/download/{commit}/{path}?Signature={SIGNATURE}")

    def do_POST(self):
        """What `hf upload` asks without Xet. Every file goes in the commit itself."""
        hub, parts = self.server, urlsplit(self.path).path.split("/")[2:]
        body = self.rfile.read(int(self.headers["Content-Length"]))
        answer = {}
        if parts == ["repos", "create"]:
            asked = json.loads(body)
            answer = {"url": f"{hub.endpoint}/datasets/{asked['organization']}/{asked['name']}"}
        elif parts[3:4] == ["preupload"]:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [one | mode for one in json.loads(body)["files"]]}
        elif parts[3:4] == ["commit"]:
            repo, sent = "/".join(parts[1:3]), [*map(json.loads, body.splitlines())][1:]
            files = {
                one["value"]["path"]: base64.b64decode(one["value"]["content"]) for one in sent
            }
            commit = hub.commit(repo, {".gitattributes": b"*.parquet filter=lfs"} | files, parts[4])
            url = f"{hub.endpoint}/datasets/{repo}/commit/{commit}"
            answer = {"commitOid": commit, "commitUrl": url}
        self._send(200, json.dumps(answer).encode())

    def _tree(self, files, url):
        folders = sorted({path.rpartition("/")[0] for path in files} - {""})
        items = [{"type": "directory", "path": path, "oid": "0" * 40} for path in folders]
        for path, data in files.items():
            blob = hashlib.sha1(data).hexdigest()
            items.append({"type": "file", "path": path, "size": len(data), "oid": blob})
            if len(data) > 1000:
                digest = hashlib.sha256(data).hexdigest()
                items[-1]["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 130}
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        link = f'<{self.server.endpoint}{url.path}?cursor={start + PAGE}>; rel="next"'
        more = {"Link": link} if start + PAGE < len(items) else {}
        self._send(200, json.dumps(items[start : start + PAGE]).encode(), **more)

    def _download(self, data):
        mishap = self.server.mishaps.pop(0) if self.server.mishaps else None
        if isinstance(mishap, int):
            return self._send(mishap, RateLimit='"resolvers";r=0;t=7')
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = data[first : last + 1]
        self.server.bytes_sent += len(body)
        return self._send(206, body, cut=mishap == "cut")

    def _send(self, status, body=b"", cut=False, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *arguments):
        """Keeps standard error quiet."""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A running stand-in, which this process and its children take for the Hub."""
    from huggingface_hub import constants

    server = StandInHub()
    settings = {"ENDPOINT": server.endpoint, "HF_TOKEN_PATH": str(tmp_path / "no-token")}
    for name, value in {**settings, "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
    monkeypatch.setenv("HF_TOKEN_PATH", settings["HF_TOKEN_PATH"])
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
