"""Lets all the stores of a test run share what transformers has shown of a checkpoint.

Loading its processor, and surveying, weighing and proving it, take most of a small build. Each is
still done once for every checkpoint and setting that decides it.
"""

from functools import cache

import pytest

from mm_assets.encoders import proof
from mm_assets.encoders.transformers.family import AnyModel
from mm_assets.io.digests import digest_json

_known = {}


@cache
def share_known_checkpoints():
    skeleton, processing, remember = AnyModel.skeleton, AnyModel.processing, AnyModel.remember
    prove, weigh = proof.prove, AnyModel.weigh_tower

    def of(model, what, compute):
        return _once(model.checkpoint, [what, model.processor_options, model.settings.cut], compute)

    def proved(family, clips=False):
        settings = family.settings.pick(*family.honours, "template_date", "template_variables")
        for name in ("feature_dtype", "max_long_edge", "target_canvas_size", "target_background"):
            settings.pop(name, None)
        return _once(family.checkpoint, ["proof", settings, clips], lambda: prove(family, clips))

    AnyModel.skeleton = lambda self: _once(self.checkpoint, "skeleton", lambda: skeleton(self))
    AnyModel.processing = lambda self: _once(
        self.checkpoint, self.processor_options, lambda: processing(self)
    )
    AnyModel.remember = lambda self, what, compute: remember(
        self, what, lambda: of(self, what, compute)
    )
    AnyModel.weigh_tower = lambda self: of(self, ["weights", self._prefix], lambda: weigh(self))
    proof.prove = proved


@pytest.fixture
def unknown_checkpoints(monkeypatch):
    """For a test that changes transformers or our encoders, and expects a build to notice."""
    monkeypatch.setattr(f"{__name__}._known", {})


def _once(checkpoint, what, compute):
    # By object, since a geometry asks for its processing for every picture.
    if "_state" not in vars(checkpoint):
        checkpoint._state = digest_json([str(checkpoint), checkpoint.files.state()])
    key = checkpoint._state, repr(what)
    if key not in _known:
        _known[key] = compute()
    return _known[key]
