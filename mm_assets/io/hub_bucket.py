"""A store in a dataset on the Hugging Face Hub."""

from mm_assets.io.bucket import Bucket
from mm_assets.io.digests import Memo
from mm_assets.io.folder import FileState
from mm_assets.io.hub import HubFolder


class HubBucket(Bucket):
    """It stays on the commit that it first saw, also in each process that it is sent to."""

    def __init__(self, url: str, memo: Memo) -> None:
        super().__init__(url)
        self._memo, self._pinned = memo, self.url

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        size = self.state(name).size
        end = size if length is None else min(size, start + length)
        if end <= start:
            return b""
        return self._ask(lambda: self._client.read(name, start, end), "reading", name)

    def state(self, name: str) -> FileState:
        if found := self._ask(lambda: self._client.entry(name), "looking at", name):
            return found
        raise FileNotFoundError(self._url_of(name))

    def list(self, folder: str) -> dict[str, FileState]:
        start = f"{folder}/".lstrip("/")
        sizes = self._ask(lambda: self._client.sizes(lambda _: True, ()), "listing", folder)
        return {name: self.state(name) for name in sorted(sizes) if name.startswith(start)}

    def _connect(self) -> HubFolder:
        self._pinned = HubFolder(self._pinned, self._memo).pinned()
        return HubFolder(self._pinned, self._memo)
