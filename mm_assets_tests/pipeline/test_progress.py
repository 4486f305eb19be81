"""What the watchers of a build hear."""

from types import SimpleNamespace

import pytest

from mm_assets.pipeline import progress as module
from mm_assets.pipeline.progress import Lines, Position, Progress


@pytest.fixture
def watched(monkeypatch):
    clock, heard = SimpleNamespace(now=100.0), []
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    watcher = SimpleNamespace(show=lambda one: heard.append(f"{one.stage}: {one}"))
    return Progress(watcher), clock, heard


def count(progress, rows):
    for _ in range(rows):
        progress.advance(1)
        progress.tick()


def test_a_stages_start_and_end_are_shown_however_soon_they_come(watched):
    progress, _, heard = watched
    for stage in ("first", "second"):
        progress.start(stage, 50, "rows")
        count(progress, 50)
    assert heard == [
        "first: 0/50 rows in 0:00:00",
        "first: 50/50 rows in 0:00:00",
        "second: 0/50 rows in 0:00:00",
        "second: 50/50 rows in 0:00:00",
    ]


def test_a_count_with_no_total_gets_one_at_its_end(watched):
    progress, clock, heard = watched
    progress.start("storing", None, "rows")
    count(progress, 1999)
    clock.now += 61
    count(progress, 6)
    progress.finish()
    assert heard == [
        "storing: 0 rows so far, in 0:00:00",
        "storing: 2,000 rows so far, in 0:01:01",
        "storing: 2,005/2,005 rows in 0:01:01",
    ]


def test_a_count_that_stands_still_is_shown_with_the_time_that_passes():
    lines = []
    log = Lines(lines.append, lines.append)
    for done, seconds in ((0, 40), (0, 130), (8, 200), (40, 900)):
        log.show(Position("encoded_cache", "images", done, 40, seconds))
    assert lines == [
        "encoded_cache: 0/40 images in 0:00:40",
        "encoded_cache: 0/40 images in 0:02:10",
        "encoded_cache: 8/40 images in 0:03:20, 0:13:20 left",
        "encoded_cache: 40/40 images in 0:15:00",
    ]
