"""Results go to standard output; progress, notes and errors to standard error."""

import functools
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from traceback import format_exception_only
from typing import Any, NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from mm_assets.cli.interruption import answering_interrupts
from mm_assets.errors import MMAssetsError, SettingsError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.wording import plain

_UNBOUNDED = 10_000


def console(*, stderr: bool = False) -> Console:
    """Interprets nothing, since names and row text are the user's."""
    made = Console(stderr=stderr, force_jupyter=False, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _UNBOUNDED
    return made


def say(text: str = "", *, style: str | None = None, stderr: bool = False) -> None:
    console(stderr=stderr).print(plain(text), style=style, soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=_simpler))


def _simpler(value: Any) -> Any:
    return asdict(value) if is_dataclass(type(value)) else str(value)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], total: Sequence[object] | None = None
) -> None:
    """Columns of whole numbers are grouped in thousands and set to the right."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, header in enumerate(headers):
        numeric = all(isinstance(row[column], int) for row in rows)
        table.add_column(plain(header), justify="right" if numeric else "left", overflow="fold")
    for row in [*rows, total] if total else rows:
        cells = [f"{cell:,}" if isinstance(cell, int) else plain(cell) for cell in row]
        table.add_row(*cells, style="bold" if row is total else None)
    console().print(table)


def warn(title: str, detail: str) -> None:
    say(f"{title}. {detail}", style="yellow")


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """A user's mistake ends in one message and status 1 or 2. A bug keeps its traceback."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        def give_up() -> None:
            say("A request to a server is still under way, and is given up.", stderr=True)
            with suppress(typer.Exit):
                fail(KeyboardInterrupt(), options.get("as_json", False))
            sys.stdout.flush()

        try:
            with (
                answering_interrupts(functools.partial(say, stderr=True), give_up),
                explained_disk_errors(options.get("store") or "the store"),
            ):
                command(**options)
        except (MMAssetsError, KeyboardInterrupt) as error:
            fail(error, options.get("as_json", False))
        except Exception as error:
            if notes := getattr(error, "__notes__", None):  # They name the user's files.
                error.__notes__ = list(map(plain, notes))
            if options.get("as_json") and not isinstance(error, typer.Exit):
                print_json({"error": " ".join("".join(format_exception_only(error)).split())})
            raise

    return run


def fail(error: MMAssetsError | KeyboardInterrupt, as_json: bool) -> NoReturn:
    interrupted = isinstance(error, KeyboardInterrupt)
    message = "Interrupted. Finished work is kept." if interrupted else str(error)
    say(message, style="red", stderr=True)
    if as_json:
        print_json({"error": message})
    raise typer.Exit(130 if interrupted else 2 if isinstance(error, SettingsError) else 1) from None
