"""`mm-assets purge`."""

from dataclasses import asdict
from typing import Annotated

from rich.filesize import decimal
from typer import Option

from mm_assets.cli.options import JsonOption, StoreOption, flags
from mm_assets.cli.output import print_json, say
from mm_assets.wording import counted


def purge(
    store: StoreOption = None,
    apply: Annotated[bool, Option("--apply", help="Delete. Without it, a dry run.")] = False,
    force: Annotated[bool, Option("--force", help="Break pins and open readers.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove every byte that was made from what is excluded. This cannot be undone."""
    from mm_assets.lineage.takedown.purge import purge
    from mm_assets.store.last_build import locate_store

    done = purge(locate_store(flags(store=store)), apply=apply, force=force)
    if as_json:
        print_json(asdict(done))
        return
    if not done.exclusions:
        say('Nothing is excluded. "mm-assets exclude" comes first.')
        return
    for release in done.withdrawn:
        say(f"withdraw  {release}")
    for obstacle in done.obstacles:
        say(obstacle + ("" if apply else " --apply needs --force to break that."), style="yellow")
    say("It cannot reach:")
    for place in done.out_of_reach:
        say(f"  {place}")
    amount = f"{counted(len(done.files), 'file')} ({decimal(done.bytes_removed)})"
    if apply:
        current = f" Release {done.successor} is current." if done.successor else ""
        say(f"Purged {amount}.{current}", style="bold green")
    else:
        again = ", and publish any other samples anew" * bool(done.withdrawn and not done.successor)
        say(f"A dry run: --apply would remove or clear {amount}{again}.", style="bold")
