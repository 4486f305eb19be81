"""A dataset on the Hugging Face Hub, read in place at one commit."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

from mm_assets.errors import SourceError
from mm_assets.io.digests import Memo
from mm_assets.io.folder import FileState, wanted_sizes
from mm_assets.io.retries import BUGS, describe, outlasting_limits
from mm_assets.libraries import require_library
from mm_assets.threads import once

_URL = re.compile(
    r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(?P<folder>.*?))?/*"
)
_TIMEOUT_SECONDS = 60
_RETRIED = (408, 500, 502, 503, 504)
"""Not 429, for which huggingface_hub reads no date and sets no bound."""
_ACCESS = 'for a private or gated dataset, accept its terms and run "hf auth login" or set HF_TOKEN'


class HubFolder:
    """huggingface_hub signs each request, and retries one that breaks.

    Its `HfFileSystem` lists with no time limit, and takes a whole file for the range that it asked
    of a mirror that ignores ranges.
    """

    is_remote = True

    def __init__(self, url: str, memo: Memo) -> None:
        require_library("huggingface-hub", "2.8", "Reading a dataset from the Hub")
        parts = _URL.fullmatch(url)
        if parts is None:
            raise SourceError(
                f"{url} names no dataset. Write hf://datasets/OWNER/NAME, then @REVISION and "
                "/FOLDER if you need them."
            )
        self.location = url
        self._repo = parts["repo"]
        self._revision = unquote(parts["revision"] or "main")
        self._named = parts["folder"] or ""
        self._memo = memo

    def pinned(self) -> str:
        try:
            return f"hf://datasets/{self._repo}@{self._resolve()}/{self._named}".rstrip("/")
        except OSError as error:
            raise SourceError(f"{self.location} is out of reach: {error}.") from error

    @property
    def only_file(self) -> str | None:
        return posixpath.basename(self._named) if self._named in self._entries() else None

    def sizes(self, wanted: Callable[[str], bool], leaving_out: Collection[str]) -> dict[str, int]:
        if self.only_file:
            return {self.only_file: self._entries()[self._named].size}
        root = self._in_repo("")
        inside = {p.removeprefix(root): e for p, e in self._entries().items() if p.startswith(root)}
        # Whatever revision each names.
        others = [f"{o['repo']}/{o['folder']}" for o in map(_URL.fullmatch, leaving_out) if o]
        return wanted_sizes(inside, wanted, f"{self._repo}/{root}".rstrip("/"), others)

    def entry(self, path: str) -> FileState | None:
        return self._entries().get(self._in_repo(path))

    def pictures(self, base: str, paths: Iterable[str]) -> dict[str, FileState | None]:
        return {path: self.entry(path) for path in paths}

    def children(self, path: str) -> list[str]:
        return self._folders().get(self._in_repo(path), [])

    def read(self, path: str, start: int, end: int) -> bytes:
        url = f"datasets/{self._repo}/resolve/{self._resolve()}/{quote(self._in_repo(path))}"
        # A range counts stored bytes, so the answer must not be compressed on its way.
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        response = _get(_hub_url(url), **headers)
        return response.content if response.status_code == 206 else response.content[start:end]

    def _in_repo(self, path: str) -> str:
        return posixpath.join(
            posixpath.dirname(self._named) if self.only_file else self._named, path
        )

    @once
    def _resolve(self) -> str:
        if re.fullmatch(r"[0-9a-f]{40}", self._revision):
            return self._revision
        revision = quote(self._revision, safe="")
        with _as_os_error():
            url = _hub_url(f"api/datasets/{self._repo}/revision/{revision}?expand=sha")
            return str(_get(url).json()["sha"])

    @once
    def _entries(self) -> dict[str, FileState]:
        listing = self._memo.remember(["hub listing", self._repo, self._resolve()], self._list)
        return {path: FileState(size, blob, 0.0, sha256) for path, size, blob, sha256 in listing}

    @once
    def _folders(self) -> dict[str, list[str]]:
        folders: dict[str, list[str]] = {}
        for folder, name in map(posixpath.split, self._entries()):
            folders.setdefault(folder, []).append(name)
        return folders

    def _list(self) -> list[list[Any]]:
        from huggingface_hub import RepoFile

        url = _hub_url(f"api/datasets/{self._repo}/tree/{self._resolve()}?recursive=true")
        files: list[RepoFile] = []
        while url:
            page = _get(url)
            with _as_os_error():
                files += (RepoFile(**item) for item in page.json() if item["type"] == "file")
            url = page.links.get("next", {}).get("url")
        digests = [file.lfs.sha256 if file.lfs else None for file in files]
        if not all(digest is None or re.fullmatch(r"[0-9a-f]{64}", digest) for digest in digests):
            raise OSError(f"the Hub hides the digests of its files; {_ACCESS}")
        return [[f.path, f.size, f.blob_id, d] for f, d in zip(files, digests, strict=True)]


def _hub_url(path: str) -> str:
    from huggingface_hub import constants

    return f"{constants.ENDPOINT}/{path}"


def _get(url: str, **headers: str) -> Any:
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    def request() -> Any:
        response = http_backoff(
            "GET",
            url,
            retry_on_status_codes=_RETRIED,
            headers=build_hf_headers() | headers,
            timeout=_TIMEOUT_SECONDS,
        )
        hf_raise_for_status(response)
        return response

    with _as_os_error():
        return outlasting_limits(request)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except BUGS:
        raise
    except Exception as error:
        # The chain is dropped, since a download is redirected to a signed URL.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise OSError(
                f"the Hub answered {status}; check the name and the revision, and {_ACCESS}"
            ) from None
        raise OSError(describe(error)) from None
