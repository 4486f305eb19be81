"""The command line. A command imports what it needs when it runs, so `--help` is quick."""

import atexit
import os
from gc import freeze
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from mm_assets.cli.options import OneValueEach
from mm_assets.cli.output import reporting_errors
from mm_assets.pipeline.executors.memory import tune_memory
from mm_assets.settings.resolution import FILE_VARIABLE

# Each is the function of that name in its own module, in the order that `--help` shows.
_COMMANDS = (
    *("demo", "init", "plan", "build", "report", "ui"),
    *("audit", "show", "trace", "releases", "diff"),
    *("pin", "rollback", "gc", "exclude", "purge", "card", "export"),
)

app = typer.Typer(
    name="mm-assets",
    help="Turn images, video and text into a training cache, and audit it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for name in _COMMANDS:
    command = getattr(import_module(f"mm_assets.cli.commands.{name}"), name)
    app.command(cls=OneValueEach)(reporting_errors(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mm-assets {version('mm-assets')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    settings: Annotated[
        str | None, typer.Option(metavar="FILE", help="Read this in place of mm-assets.toml.")
    ] = None,
) -> None:
    if settings:
        os.environ[FILE_VARIABLE] = os.path.abspath(settings)


def main() -> None:
    # Otherwise Python ends by searching all of torch and Dagster for cycles, which takes seconds.
    atexit.register(freeze)
    tune_memory()
    app(prog_name="mm-assets")
