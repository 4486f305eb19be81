import threading
from contextlib import closing

import numpy as np
import pytest

from mm_assets.pipeline.executors.saving import Saver
from mm_assets.store.formats.packs import CHECKPOINTS, PackKind, open_pack
from mm_assets.store.formats.tensors import RowType
from mm_assets.store.store import Store

KIND = PackKind("0" * 64, "codes", RowType("U8"))


def add(saver, number):
    saver.add(bytes([number]) * 32, {"codes": np.full(3, number, np.uint8)})


def saved(store):
    packs = [open_pack(store, name) for name in store.files.list(CHECKPOINTS)]
    return sorted(pack.read(index)[0] for pack in packs for index in pack.held().values())


def test_the_model_goes_on_during_a_save(tmp_path, monkeypatch):
    store, went_on = Store(tmp_path / "store"), threading.Event()
    adopt = store.files.adopt
    monkeypatch.setattr(store.files, "adopt", lambda *given: went_on.wait(30) and adopt(*given))
    with closing(Saver(store, f"{CHECKPOINTS}/work", [KIND], 0)) as saver:
        add(saver, 1)
        went_on.set()
        add(saver, 2)
    assert saved(store) == [1, 2]


@pytest.mark.parametrize("seconds", [0, 3600])
@pytest.mark.parametrize("count", [1, 2])
def test_a_save_that_fails_is_raised_and_tried_again(tmp_path, monkeypatch, count, seconds):
    store = Store(tmp_path / "store")

    def fail_once(*_):
        monkeypatch.undo()
        raise OSError("No space")

    def work():
        with closing(Saver(store, f"{CHECKPOINTS}/work", [KIND], seconds)) as saver:
            for number in range(count):
                add(saver, number)

    monkeypatch.setattr(store.files, "adopt", fail_once)
    with pytest.raises(OSError, match="No space"):
        work()
    assert saved(store) == list(range(count))
