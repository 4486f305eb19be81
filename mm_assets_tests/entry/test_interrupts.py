"""An interrupt that Python or Dagster drops still stops the caller of `build`."""

import asyncio
import signal

import dagster as dg
import pytest

from mm_assets.entry.interrupts import losing_no_interrupt
from mm_assets_tests.kit.memory import build, row, seeds


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_an_interrupt_as_the_run_is_recorded_stops_the_caller(monkeypatch):
    succeed = dg.DagsterEvent.job_success

    def interrupted(context):
        signal.raise_signal(signal.SIGINT)
        return succeed(context)

    monkeypatch.setattr(dg.DagsterEvent, "job_success", interrupted)
    with pytest.raises(KeyboardInterrupt):
        build([row(0)])
    assert seeds("cache") == [0]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_in_a_finaliser_is_raised_at_the_end():
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), losing_no_interrupt():
        Garbage()


def test_a_programs_own_handlers_keep_their_signals():
    async def main():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with losing_no_interrupt():
            signal.raise_signal(signal.SIGUSR1)
        return await asyncio.wait_for(heard.wait(), 60)

    assert asyncio.run(main())
    noted = []
    signal.signal(signal.SIGINT, lambda number, _: noted.append(number))
    with losing_no_interrupt():
        signal.raise_signal(signal.SIGINT)
    assert noted == [signal.SIGINT]
