"""One commit of a Hub repository. Files are fetched one by one into the usual Hub cache."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors

from mm_assets.checkpoints.files import ADAPTER_CONFIG, COMMIT, is_read
from mm_assets.checkpoints.weights import shapes_in
from mm_assets.errors import ModelError
from mm_assets.io.digests import Memo
from mm_assets.io.retries import RateLimited, T, describe, outlasting_limits

_FAILURES = (OSError, httpx2.HTTPError, errors.EntryNotFoundError)
_LONGEST_WAIT = 60


class HubRepository:
    def __init__(self, repository: str, revision: str | None, memo: Memo) -> None:
        self.location = repository
        self._memo = memo
        self._timeout = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
        self.revision, self._names = self._resolve(revision or constants.DEFAULT_REVISION)

    def has(self, name: str) -> bool:
        return name in self._names

    def is_on_disk(self, name: str) -> bool:
        return self._cached(name, self.revision) is not None

    def path(self, name: str) -> Path:
        if path := self._cached(name, self.revision):
            return path

        def download() -> Path:
            # A download retries for half a minute; this one request fails at once.
            url = hub.hf_hub_url(self.location, name, revision=self.revision)
            hub.get_hf_file_metadata(url)
            return Path(hub.hf_hub_download(self.location, name, revision=self.revision))

        return self._fetch(name, download)

    def tensor_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        if path := self._cached(name, self.revision):
            return shapes_in(path)
        parse = partial(hub.HfApi().parse_safetensors_file_metadata, timeout=self._timeout)
        header = self._fetch(name, lambda: parse(self.location, name, revision=self.revision))
        return {tensor: tuple(entry.shape) for tensor, entry in header.tensors.items()}

    def state(self, subfolder: str = "") -> Any:
        # The names count, since a listing made offline may lack files that the commit has.
        return [self.location, self.revision, subfolder, self._names]

    def require_unchanged(self) -> None:
        """A commit cannot change."""

    def _resolve(self, revision: str) -> tuple[str, list[str]]:
        if COMMIT.fullmatch(revision) and (names := self._memo.get(self._listing_key(revision))):
            return revision, names
        api = hub.HfApi()
        try:
            found = outlasting_limits(
                lambda: api.model_info(self.location, revision=revision, timeout=self._timeout)
            )
        except RateLimited as error:
            # The Hub is there, and may have a newer commit than the local cache.
            raise ModelError(f"{self.location} cannot be looked up: {error}.") from error
        except errors.HFValidationError as error:
            raise ModelError(
                f"{self.location} is neither a folder nor a Hub id. Check the path."
            ) from error
        except _FAILURES as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (400, 401, 403, 404):
                raise ModelError(self._refusal(error, revision)) from error
            return self._resolve_offline(revision, describe(error).rstrip("."))
        commit = str(found.sha)
        names = sorted(file.rfilename for file in found.siblings or [] if is_read(file.rfilename))
        self._memo.put(self._listing_key(commit), names)
        config = self._cached_config(revision)
        if config is None or config.parent.name != commit:
            # Records the name in the Hub cache, which a download by commit does not do.
            with contextlib.suppress(*_FAILURES):
                outlasting_limits(lambda: api.resolve_revision(self.location, revision=revision))
        return commit, names

    def _resolve_offline(self, revision: str, outage: str) -> tuple[str, list[str]]:
        config = self._cached_config(revision)
        if config is None:
            raise ModelError(
                f"{self.location} is not a folder, the Hub cannot be reached ({outage}), and "
                f"revision {revision} is not in the local Hub cache. Check the connection, "
                "HF_ENDPOINT and HF_HUB_OFFLINE, or give the folder of a copy."
            )
        snapshot = config.parent
        names = self._memo.get(self._listing_key(snapshot.name))
        if names is None:
            present = (path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*"))
            names = sorted(filter(is_read, present))
        return snapshot.name, names

    def _refusal(self, error: Exception, revision: str) -> str:
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.location} has no revision {revision}. Give a branch, tag or commit."
        return (
            f"{self.location} is not a folder, and the Hub has no such model that you may read. "
            'Check the name; for a private or gated model, get access and run "hf auth login".'
        )

    def _fetch(self, name: str, request: Callable[[], T]) -> T:
        try:
            return outlasting_limits(request)
        except RateLimited as error:
            raise ModelError(f"{name} of {self.location} cannot be fetched: {error}.") from error
        except (*_FAILURES, errors.SafetensorsParsingError) as error:
            # The chain is dropped, since a download is redirected to a signed URL.
            raise ModelError(
                f"{name} of {self.location} is not in the local Hub cache and cannot be fetched "
                f"({describe(error).rstrip('.')}). Check the connection, the free disk space and "
                "your access to the model, or give the folder of a copy."
            ) from None

    def _cached(self, name: str, revision: str) -> Path | None:
        path = hub.try_to_load_from_cache(self.location, name, revision=revision)
        return Path(path) if isinstance(path, str) else None

    def _cached_config(self, revision: str) -> Path | None:
        return self._cached("config.json", revision) or self._cached(ADAPTER_CONFIG, revision)

    def _listing_key(self, commit: str) -> list[Any]:
        # The number rises whenever `is_read` takes more files, which a remembered listing lacks.
        return ["hub listing", 3, self.location, commit]
