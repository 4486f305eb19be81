from contextlib import nullcontext

import dagster as dg
import pytest

from mm_assets.defs.history import recording
from mm_assets_tests.kit.restored import built, original  # noqa: F401


@pytest.fixture
def history(monkeypatch):
    """Where commands record their runs: in memory, since each database on disk takes a second."""
    with dg.DagsterInstance.ephemeral() as instance:
        monkeypatch.setattr(recording, "open_instance", lambda *_: nullcontext(instance))
        yield instance
