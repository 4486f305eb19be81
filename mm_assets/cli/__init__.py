"""The command line. A command imports what it needs when it runs, so `--help` is quick."""

import typer

from mm_assets.cli.commands import (
    audit,
    build,
    demo,
    diff,
    gc,
    init,
    plan,
    releases,
    report,
    trace,
    ui,
)
from mm_assets.cli.output import reporting_errors

app = typer.Typer(
    name="mm-assets",
    help="Turn interleaved text-and-image data into a training cache, and audit it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for command in (
    demo.demo,
    init.init,
    plan.plan,
    build.build,
    report.report,
    ui.ui,
    audit.audit,
    trace.trace,
    releases.releases,
    diff.diff,
    gc.gc,
):
    app.command()(reporting_errors(command))


def main() -> None:
    app(prog_name="mm-assets")
