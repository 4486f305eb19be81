"""A build's progress: bars on a terminal, and a line now and then in a log."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as rich

from mm_assets.cli.output import console
from mm_assets.pipeline.progress import Lines, Position, Progress
from mm_assets.wording import plain


class _Bars:
    def __init__(self, bars: rich.Progress) -> None:
        self._bars = bars
        self._tasks: dict[str, rich.TaskID] = {}

    def show(self, position: Position) -> None:
        if position.stage not in self._tasks:
            self._tasks[position.stage] = self._bars.add_task(position.stage, text=position)
        task = self._tasks[position.stage]
        self._bars.update(task, completed=position.done, total=position.total, text=position)

    def note(self, text: str) -> None:
        self._bars.console.print(plain(text), soft_wrap=True)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    screen = console(stderr=True)
    with rich.Progress(
        "{task.description}",
        rich.BarColumn(bar_width=24),
        "{task.fields[text]}",
        console=screen,
        disable=not screen.is_terminal,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as display:
        bars = _Bars(display)
        yield Progress(bars if screen.is_terminal else Lines(bars.note, bars.note))
