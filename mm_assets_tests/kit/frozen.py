"""Copies of the stores that released versions wrote."""

import json
import shutil
from pathlib import Path

from mm_assets_tests.kit import client
from mm_assets_tests.kit.project import Project

FIRST, SECOND = (Path(__file__).parents[1] / f"frozen/format-{n}" for n in (1, 2))
_PLACES = ("source", "overlay", "model", "teacher_model", "reference_model")


class Frozen(Project):
    """`own` has the settings that the store was built with."""

    def __init__(self, folder, store, source, model, own):
        super().__init__(folder, model)
        shutil.copytree(store, self.store)
        shutil.copytree(source, self.source)
        self.own = {"test_fraction": 0.2, "validation_fraction": 0.2, **own}
        self.seen = json.loads((store.parents[1] / "seen" / f"{store.name}.json").read_text())

    def places(self):
        named = self.settings(**self.own)
        return {name: named[name] for name in _PLACES if name in named}

    def view(self, release=None, **places):
        return client.view(self.store, release, **places)


def assert_kept(then, now, where=""):
    """Whatever was there is there still. A later version may add keys."""
    if isinstance(then, dict):
        for name in then:
            assert_kept(then[name], now[name], f"{where}.{name}")
    elif isinstance(then, list):
        assert len(then) == len(now), where
        for number, pair in enumerate(zip(then, now, strict=True)):
            assert_kept(*pair, f"{where}[{number}]")
    else:
        assert then == now, where
