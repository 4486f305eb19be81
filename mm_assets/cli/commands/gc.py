"""`mm-assets gc`."""

from dataclasses import asdict
from typing import Annotated

from rich.filesize import decimal
from typer import Option

from mm_assets.cli.options import JsonOption, StoreOption, flags
from mm_assets.cli.output import print_json, say
from mm_assets.wording import counted


def gc(
    store: StoreOption = None,
    keep: Annotated[
        int, Option(min=0, metavar="N", help="Keep the N newest full releases, and the current.")
    ] = 3,
    apply: Annotated[bool, Option("--apply", help="Delete. Without it, a dry run.")] = False,
    grace_hours: Annotated[
        float | None,
        Option(
            min=0,
            help="Keep releases that were read, and files that were written, this recently.",
            show_default="24, but 0 for the files of a local store",
        ),
    ] = None,
    drop_draft: Annotated[
        bool, Option("--drop-draft", help="Give up the work of builds that did not publish.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove old releases, and the files and features that nothing else needs."""
    from mm_assets.lineage.gc import collect
    from mm_assets.store.last_build import locate_store

    location = locate_store(flags(store=store))
    done = collect(location, keep, apply=apply, grace_hours=grace_hours, drop_draft=drop_draft)
    if as_json:
        print_json(asdict(done))
        return
    for release in done.kept_releases:
        why = [f"pinned as {name}" for name, pinned in done.pins.items() if pinned == release]
        why += ["open in a running process"] * (release in done.in_use)
        why += ["read lately; --grace-hours 0 removes it"] * (release in done.lately_read)
        say(f"keep    {release}" + "".join(f"  ({one})" for one in why))
    for release in done.removed_releases:
        say(f"remove  {release}")
    for doubt in done.doubts:
        say(doubt, style="yellow")
    amount = f"{decimal(done.bytes_freed)} in {counted(len(done.files), 'file')}"
    if not done.files:
        say("Nothing to remove.", style="bold")
    elif apply:
        say(f"Freed {amount}.", style="bold green")
    else:
        say(f"A dry run: --apply would free {amount}.", style="bold")
