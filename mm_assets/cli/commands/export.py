"""`mm-assets export`."""

import json
from dataclasses import asdict
from typing import Annotated

from rich.filesize import decimal
from typer import Argument

from mm_assets.cli.bars import progress_bars
from mm_assets.cli.options import JsonOption, ReleaseOption, StoreOption, located
from mm_assets.cli.output import print_json, say
from mm_assets.io.disk import explained_disk_errors
from mm_assets.wording import counted


def export(
    destination: Annotated[str, Argument(help="A new or empty folder, or an s3:// URL.")],
    store: StoreOption = None,
    release: ReleaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write one release to a folder or a bucket, with nothing else of the store, to hand it on."""
    from mm_assets.lineage.export import export
    from mm_assets.report.card import croissant, gather_facts, markdown
    from mm_assets.store.store import Store

    def card(exported: Store, release_id: str) -> dict[str, str]:
        facts = gather_facts(exported, release_id)
        metadata = json.dumps(croissant(facts), indent=1) + "\n"
        return {"README.md": markdown(facts), "croissant.json": metadata}

    with progress_bars() as progress, explained_disk_errors(destination):
        done = export(located(store), destination, release, card, progress)
    warnings = gather_facts(Store(done.destination), done.release).warnings
    if as_json:
        print_json(asdict(done) | {"warnings": warnings})
        return
    for warning in warnings:
        say(warning, style="yellow")
    if done.excluded_since:
        left_out = counted(done.excluded_since, "sample")
        say(f"Left out {left_out}, excluded since the release was published.", style="yellow")
    say(
        f"Release {done.exported_from} is exported to {done.destination} as {done.release}: "
        f"{counted(done.samples, 'sample')} in {counted(done.files, 'file')} "
        f"({decimal(done.bytes)}).",
        style="bold green",
    )
