"""A model on a Hub that answers 429."""

# ruff: noqa: F811
import time
from email.utils import formatdate

import numpy as np
import pytest
from safetensors.numpy import save_file

from mm_assets.checkpoints.hub import HubRepository
from mm_assets.errors import ModelError
from mm_assets.io.digests import Memo
from mm_assets_tests.kit.hub import REPOSITORY, hub  # noqa: F401


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    return taken


@pytest.fixture(autouse=True)
def moved_on(hub, tmp_path, pauses):
    """The Hub's model has moved on from the commit that the local cache holds."""
    for name in ("old", "new"):
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(name)
        save_file({"weight": np.zeros((2, 3))}, folder / "model.safetensors")
    hub.publish(tmp_path / "old")
    assert config() == "old"
    hub.publish(tmp_path / "new")


def repository():
    return HubRepository(REPOSITORY, None, Memo(None))


def config():
    return repository().path("config.json").read_text()


@pytest.mark.parametrize(
    ("limits", "waits"),
    [
        ([{"Retry-After": "17"}, {"Retry-After": "0"}], [17, 1]),
        ([{"RateLimit": '"api";r=0;t=55'}], [55]),
        ([{}, {"Retry-After": "soon"}, {"Retry-After": "-5"}, {}], [1, 1, 2, 4]),
        ([{"Retry-After": formatdate(0, usegmt=True)}], [1]),
        ([None, {"Retry-After": "8"}, None, {"Retry-After": "9"}], [8, 9]),
    ],
)
def test_it_waits_as_asked_and_gets_the_newest_commit(hub, pauses, limits, waits):
    hub.limits = limits
    assert config() == "new"
    assert pauses == waits


def test_a_date_is_counted_from_the_servers_clock(hub, pauses, monkeypatch):
    clock = "Sun, 06 Nov 1994 08:49:37 GMT"
    monkeypatch.setattr(hub.RequestHandlerClass, "date_time_string", lambda _: clock)
    hub.limits = [{"Retry-After": "Sun, 06 Nov 1994 08:51:37 GMT"}]
    assert config() == "new"
    assert pauses == [120]


def test_the_shapes_of_weights_are_waited_for_too(hub, pauses):
    found = repository()
    hub.limits = [{"Retry-After": "3"}]
    assert found.tensor_shapes("model.safetensors") == {"weight": (2, 3)}
    assert pauses == [3]


@pytest.mark.parametrize("limit", [{"Retry-After": "86400"}, {"Retry-After": "250"}, {}])
@pytest.mark.parametrize("answered", [0, 2])
def test_a_lasting_limit_is_an_error_and_never_the_stale_copy(hub, pauses, limit, answered):
    hub.limits = [None] * answered + [limit] * 100
    with pytest.raises(ModelError, match=rf"{REPOSITORY}.*\(429\) for over 10 minutes.*HF_TOKEN"):
        config()
    assert sum(pauses) <= 600
