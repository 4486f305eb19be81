# ruff: noqa: F811
import pytest

from mm_assets.demo.standin import write_standin
from mm_assets.encoders.model import Model
from mm_assets.errors import ModelError
from mm_assets.io.digests import Memo
from mm_assets.settings.fields import Settings
from mm_assets_tests.kit.conversations import model_of
from mm_assets_tests.kit.hub import REPOSITORY, hub  # noqa: F401


@pytest.fixture
def ask(hub, tmp_path):
    def report(memo, fetch=False, **settings):
        model = Model(Settings(**{"model": REPOSITORY, **settings}), Memo(tmp_path / memo))
        try:
            made = [model.contract(kind, fetch) for kind in ("tokenizer", "encoder", "teacher")]
        except ModelError as error:
            return str(error)
        prints = [contract and contract.fingerprint for contract in made]
        return {"prints": prints, "details": made[0].details, "pinned": model.pinned()}

    return lambda *questions, memo="memo": [report(memo, **one) for one in questions]


def weights(hub):
    return [name for name in hub.downloads if name.endswith(".safetensors")]


def test_only_the_towers_files_are_fetched_and_they_serve_offline(hub, ask, uniar):
    commit = hub.publish(uniar)
    local = model_of(uniar)
    expected = [
        local.contract("tokenizer").fingerprint,
        local.contract("encoder").fingerprint,
        None,
    ]

    (planned,) = ask({})
    assert planned["prints"] == [expected[0], None, None]
    assert planned["pinned"] == {"revision": commit}
    assert planned["details"] == local.contract("tokenizer").details | {
        "model": REPOSITORY,
        "revision": commit,
    }
    assert weights(hub) == []

    (built,) = ask({"fetch": True})
    assert built["prints"] == expected
    assert weights(hub) == [f"model-0000{n}-of-00003.safetensors" for n in (1, 2)]

    hub.close()
    offline, absent, unknown = ask(
        {}, {"tower": "bsq_encoder"}, {"revision": "never-seen"}, memo="another store"
    )
    assert offline["prints"] == expected
    assert "bsq_encoder/config.json" in absent
    assert "the Hub cannot be reached" in unknown


def test_a_pinned_commit_outlasts_a_push_and_needs_no_request(hub, ask, uniar, tmp_path):
    first = hub.publish(uniar)
    (before,) = ask({"tower": "bsq_encoder", "fetch": True})
    assert weights(hub) == ["bsq_encoder/model.safetensors"]
    second = hub.publish(write_standin(tmp_path / "next", seed=1))
    hub.requests.clear()

    pinned, latest, no_revision, no_model = ask(
        {"tower": "bsq_encoder", **before["pinned"]},
        {"tower": "bsq_encoder", "fetch": True},
        {"revision": "v9"},
        {"model": "someone/else"},
    )
    assert pinned == before
    assert not any(first in path for path in hub.requests)
    assert latest["pinned"] == {"revision": second}
    assert latest["prints"][1] != before["prints"][1]
    assert "has no revision v9" in no_revision
    assert "the Hub has no such model" in no_model


def test_a_teacher_is_pinned_and_fetched_only_when_asked(hub, ask, idefics3):
    commit = hub.publish(idefics3, "v1")
    settings = {"model": str(idefics3), "teacher_model": REPOSITORY, "teacher_revision": "v1"}
    planned, built = ask(settings, settings | {"fetch": True})
    assert planned["prints"][2] is None
    assert planned["pinned"] == {"teacher_revision": commit}
    local = model_of(idefics3, teacher_model=str(idefics3))
    assert built["prints"][2] == local.contract("teacher").fingerprint
