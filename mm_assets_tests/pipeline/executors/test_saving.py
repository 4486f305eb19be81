import threading
from contextlib import closing

import pytest

from mm_assets.pipeline.executors.saving import Saver


def add(saver, number):
    saver.add(bytes([number]), {"output": bytes(3)})


def test_the_model_goes_on_during_a_save():
    saved, went_on = [], threading.Event()
    with closing(Saver(lambda entries: went_on.wait(30) and saved.extend(entries), 0)) as saver:
        add(saver, 1)
        went_on.set()
        add(saver, 2)
    assert sorted(saved) == [b"\1", b"\2"]


def test_three_saves_run_at_once():
    saved, together = [], threading.Barrier(3, timeout=30)
    with closing(Saver(lambda entries: (together.wait(), saved.extend(entries)), 0)) as saver:
        for number in range(6):
            add(saver, number)
    assert sorted(saved) == [bytes([number]) for number in range(6)]


@pytest.mark.parametrize("seconds", [0, 3600])
@pytest.mark.parametrize("count", [1, 2])
def test_a_save_that_fails_is_raised_and_tried_again(count, seconds):
    saved, failures = [], [OSError("No space")]

    def save(entries):
        if failures:
            raise failures.pop()
        saved.extend(entries)

    def work():
        with closing(Saver(save, seconds)) as saver:
            for number in range(count):
                add(saver, number)

    with pytest.raises(OSError, match="No space"):
        work()
    assert sorted(saved) == [bytes([number]) for number in range(count)]
