"""`mm-assets report`."""

from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from typer import Option

from mm_assets.cli.bars import progress_bars
from mm_assets.cli.options import (
    JsonOption,
    LastBuildOption,
    RowOption,
    ShardOption,
    StoreOption,
    located,
)
from mm_assets.cli.output import print_json, say, warn
from mm_assets.errors import SettingsError
from mm_assets.wording import counted

_DEFAULT = Path("report.html")
_SIGNATURE = " · mm-assets</title>".encode()


def report(
    store: StoreOption = None,
    release: LastBuildOption = None,
    output: Annotated[Path, Option(metavar="FILE", help="Where to write the page.")] = _DEFAULT,
    dataset: Annotated[str | None, Option(metavar="NAME", help="Show its samples.")] = None,
    split: Annotated[str | None, Option(metavar="NAME", help="Show its samples.")] = None,
    sample: Annotated[
        list[str] | None, Option(metavar="ID", help="Show this row. May be repeated.")
    ] = None,
    text: Annotated[str | None, Option(help="Show rows that say this, in any case.")] = None,
    shard: ShardOption = None,
    row: RowOption = None,
    reason: Annotated[
        str | None, Option(metavar="NAME", help="Show rows rejected or left out for it.")
    ] = None,
    where: Annotated[
        str | None, Option(metavar="SQL", help="Show rows that meet this condition.")
    ] = None,
    samples: Annotated[int | None, Option(min=1, metavar="N", help="How many to show.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write one HTML page that shows what the model would be trained on."""
    from mm_assets.report import Choice, write_report

    if output == _DEFAULT and output.is_file() and _SIGNATURE not in output.read_bytes():
        raise SettingsError(f"{output} is not a report of ours. Name another file with --output.")
    choice = Choice(text, tuple(sample or ()), dataset, None, split, shard, row, reason, where)
    with progress_bars() as progress:
        written = write_report(located(store), output, release, progress, choice, samples)
    if as_json:
        print_json(written)
        return
    subject = f"Release {written.release}" if written.release else "Unreleased work"
    say(f"{subject}: {counted(written.rows, 'sample')}, {written.rejected:,} rejected.")
    if written.chosen is not None:
        say(f"Rows that fit the choice: {written.chosen:,}.")
    for finding in written.findings:
        if finding.level == "warning":
            warn(finding.title, finding.detail)
    say(f"Wrote {written.path} ({decimal(written.bytes)}).", style="bold green")
