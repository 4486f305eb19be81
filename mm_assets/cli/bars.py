"""A build's progress: bars on a terminal, and a line now and then in a log."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from mm_assets.cli.output import console, plain
from mm_assets.pipeline.progress import Position

_FIRST_LINE_SECONDS, _LINE_SECONDS = 3.0, 30.0


class Bars:
    def __init__(self, bars: Progress) -> None:
        self._bars = bars
        self._tasks: dict[str, TaskID] = {}
        self._printed: dict[str, float] = {}

    def show(self, position: Position) -> None:
        stage, done, total = position.stage, position.done, position.total
        count = f"{done:,}/{total:,} {position.unit}"
        if done == total:
            timing = f"in {timedelta(seconds=round(position.seconds))}"
        elif done:
            timing = f"{timedelta(seconds=round(position.seconds * (total - done) / done))} left"
        else:
            timing = ""
        if self._bars.console.is_terminal:
            if stage not in self._tasks:
                self._tasks[stage] = self._bars.add_task(stage, count=count, timing=timing)
            task = self._tasks[stage]
            self._bars.update(task, completed=done, total=total, count=count, timing=timing)
            return
        last = self._printed.get(stage, 0)
        if done == total or position.seconds - last >= min(
            max(last, _FIRST_LINE_SECONDS), _LINE_SECONDS
        ):
            self._printed[stage] = position.seconds
            self.note(f"{stage}: {count} {timing}")

    def note(self, text: str) -> None:
        self._bars.console.print(plain(text), soft_wrap=True)


@contextmanager
def progress_bars() -> Iterator[Bars]:
    screen = console(stderr=True)
    with Progress(
        TextColumn("{task.description}"),
        BarColumn(bar_width=24),
        TextColumn("{task.fields[count]}"),
        TextColumn("{task.fields[timing]}", style="dim"),
        console=screen,
        disable=not screen.is_terminal,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bars:
        yield Bars(bars)
