import uuid

import pytest


@pytest.fixture(autouse=True)
def new_machine(tmp_path, monkeypatch):
    """Each test starts with an empty user cache folder, and calls this for another."""

    def move():
        folder = tmp_path / f"cache-{uuid.uuid4().hex[:8]}"
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
        return folder

    move()
    return move


@pytest.fixture
def downloads(monkeypatch):
    """The names of the objects whose contents the store has asked for."""
    from mm_assets.io.s3 import S3Bucket

    names, read = [], S3Bucket._read

    def noted(self, url, *span):
        names.append(url.removeprefix(f"{self.url}/"))
        return read(self, url, *span)

    monkeypatch.setattr(S3Bucket, "_read", noted)
    return names
