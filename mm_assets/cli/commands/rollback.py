"""`mm-assets rollback`."""

from typing import Annotated

from typer import Argument, Option

from mm_assets.cli.options import JsonOption, StoreOption, flags
from mm_assets.cli.output import print_json, say
from mm_assets.wording import printable


def rollback(
    release: Annotated[str, Argument(help="An id, its start, or a pin.")],
    reason: Annotated[str, Option(metavar="TEXT", help="Recorded, with who and when.")] = "",
    force: Annotated[bool, Option("--force", help="Even to a trial, or to excluded rows.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make another release current, and hold the automation until a build by hand."""
    from mm_assets.lineage.rollback import roll_back
    from mm_assets.store.last_build import locate_store

    location = locate_store(flags(store=store))
    done = roll_back(location, release, printable(reason) or None, force=force)
    if as_json:
        print_json(done.model_dump(mode="json"))
    else:
        say(f"Release {done.release} is current, in place of {done.previous}.", style="bold green")
        say("The automation waits until someone builds by hand.")
        if done.previous not in (None, done.release):
            say(
                f"A build would publish {done.previous} again from the data and settings that made "
                "it, since a rollback changes neither.",
                style="yellow",
            )
