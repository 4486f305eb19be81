"""A build's progress: bars on a terminal or in a notebook, and a line now and then in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

from rich import progress as rich

from mm_assets.cli.output import console, say
from mm_assets.pipeline.progress import Lines, Position, Progress
from mm_assets.wording import plain


class _Bars:
    def __init__(self, bars: rich.Progress) -> None:
        self._bars = bars
        self._tasks: dict[str, rich.TaskID] = {}

    def show(self, position: Position) -> None:
        if position.stage not in self._tasks:
            added = self._bars.add_task(position.stage, total=None, text=position)
            self._tasks[position.stage] = added
        task = self._tasks[position.stage]
        self._bars.update(task, completed=position.done, total=position.total, text=position)

    def note(self, text: str) -> None:
        self._bars.console.print(plain(text), soft_wrap=True)


class _NotebookBars:
    """Plain HTML, which every notebook shows, and keeps when it is saved. It needs no widgets."""

    def __init__(self) -> None:
        self._positions: dict[str, Position] = {}
        self._output: Any = None

    def show(self, position: Position) -> None:
        from IPython.display import DisplayHandle

        self._positions[position.stage] = position
        rows = "".join(map(_html_row, self._positions.values()))
        lines = (f"{one.stage}: {one}" for one in self._positions.values())
        shown = {"text/html": f"<table>{rows}</table>", "text/plain": "\n".join(lines)}
        if self._output is None:
            self._output = DisplayHandle()
            self._output.display(shown, raw=True)
        else:
            self._output.update(shown, raw=True)

    def note(self, text: str) -> None:
        say(text, stderr=True)


def _html_row(position: Position) -> str:
    """A bar with no value moves to and fro."""
    share = "" if position.total is None else f' value="{position.done}" max="{position.total}"'
    return (
        f"<tr><td>{escape(position.stage)}</td><td><progress{share}></progress></td>"
        f'<td style="text-align: left">{escape(str(position))}</td></tr>'
    )


@contextmanager
def progress_bars() -> Iterator[Progress]:
    if (ipython := sys.modules.get("IPython")) and hasattr(ipython.get_ipython(), "kernel"):
        yield Progress(_NotebookBars())
        return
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
