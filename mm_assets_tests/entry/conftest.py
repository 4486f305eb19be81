from contextlib import nullcontext

import pytest

from mm_assets.defs.history import recording


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_history(monkeypatch):
    """Dagster's databases would take most of each test's time."""
    monkeypatch.setattr(recording, "recording", lambda *_: nullcontext())
