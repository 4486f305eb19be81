"""`mm-assets card`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mm_assets.cli.options import JsonOption, ReleaseOption, StoreOption, located
from mm_assets.cli.output import print_json, say


def card(
    store: StoreOption = None,
    release: ReleaseOption = None,
    output: Annotated[Path, Option(metavar="DIR", help="Where to write the files.")] = Path("card"),
    as_json: JsonOption = False,
) -> None:
    """Write a release's dataset card and Croissant metadata, with its licences."""
    from mm_assets.report.card import write_card
    from mm_assets.store.releases import find_id
    from mm_assets.store.store import Store

    opened = Store.existing(located(store))
    written = write_card(opened, find_id(opened, release), output.absolute())
    if as_json:
        print_json(written)
        return
    for warning in written.warnings:
        say(warning, style="yellow")
    say(f"Wrote {written.card} and {written.croissant}.", style="bold green")
