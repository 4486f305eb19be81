"""Copies of the stores that released versions wrote."""

import json
import math
import shutil
from pathlib import Path

from transformers import AutoTokenizer, Trainer

from mm_assets import open_cache, with_cache
from mm_assets.lineage.audit import audit
from mm_assets.lineage.gc import collect
from mm_assets.lineage.trace import trace
from mm_assets.report import write_report
from mm_assets_tests.kit import client, trainers
from mm_assets_tests.kit.project import Project
from mm_assets_tests.kit.stores import lasting_files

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

    def view(self, release=None):
        datasets = {name: table["source"] for name, table in self.own.get("datasets", {}).items()}
        overlay = {"overlay": self.own["overlay"]} if "overlay" in self.own else {}
        return client.view(
            self.store, release, source={"default": self.source, **datasets}, **overlay
        )

    def assert_resumes(self, seen, release=None):
        loader = client.loader_of(open_cache(self.store, "train", release))
        loader.load_state_dict(seen["loader_state"])
        assert [batch["sample_ids"] for batch, _ in loader] == seen["batches_after_state"]

    def assert_trains(self):
        cache = open_cache(self.store, "train")
        cache.verify(tokenizer=AutoTokenizer.from_pretrained(self.model))
        if self.model.name == "uniar":  # transformers cannot load it.
            cache.verify(model=self.model)
            return
        cache.verify(model=(model := trainers.load(self.model)))
        options = {"max_steps": 1, "train_sampling_strategy": "random"}
        arguments = trainers.arguments(Trainer, self.folder, **options)
        trainer = with_cache(Trainer)(model=model, args=arguments, train_dataset=cache)
        assert 0 < trainer.train().training_loss < math.inf

    def assert_works_as_it_lies(self):
        before, store = lasting_files(self.store), str(self.store)
        for seen in self.seen:
            assert_kept(seen, self.view(seen["release"]))
            self.assert_resumes(seen, seen["release"])
            report = audit(store, seen["release"], deep=True, flags=self.places())
            assert (report.faults, report.samples_remade) == ((), len(seen["items"]))
        assert (report.source, report.model) == ("unchanged", "unchanged"), report
        first = seen["items"][0]
        assert trace(store, first["sample_id"]).placement.split == first["split"]
        assert write_report(store, self.folder / "page.html").rows == len(seen["items"])
        assert lasting_files(self.store) == before
        self.assert_trains()

    def assert_rebuild_changes_nothing(self):
        seen, result = self.seen[-1], self.build(**self.own)
        work = ("images_encoded", "teacher_samples_scored", "reference_samples_scored")
        assert [result[name] for name in (*work, "groups_left_train")] == [0, 0, 0, 0]
        assert_kept(seen | {"release": result["release"]}, self.view())
        self.assert_resumes(seen)
        return result

    def assert_sound_after_gc(self):
        collect(str(self.store), 0, apply=True, grace_hours=0)
        assert audit(str(self.store), drift=False).faults == ()


def assert_kept(then, now, where=""):
    """Whatever was there is there still. A later version may add keys."""
    if isinstance(then, dict):
        for name in then:
            assert_kept(then[name], now[name], f"{where}.{name}")
    elif isinstance(then, list):
        assert len(then) == len(now), where
        for number, pair in enumerate(zip(then, now, strict=True)):
            assert_kept(*pair, f"{where}[{number}]")
    elif (where, then) != (".packed_batch", None):  # A later version may pack for more models.
        assert then == now, where
