"""`mm-assets exclude`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from mm_assets.cli.options import JsonOption, StoreOption, flags
from mm_assets.cli.output import print_json, print_table, say
from mm_assets.errors import SettingsError
from mm_assets.wording import counted, printable, some


def exclude(
    image: Annotated[
        list[str] | None, Option(metavar="FILE_OR_SHA256", help="An image. May be repeated.")
    ] = None,
    video: Annotated[
        list[str] | None,
        Option(metavar="FILE_OR_SHA256", help="A clip, or a folder of frames, likewise."),
    ] = None,
    sample: Annotated[list[str] | None, Option(metavar="ID", help="A sample, likewise.")] = None,
    file: Annotated[Path | None, Option(metavar="LIST", help="One of those on each line.")] = None,
    reason: Annotated[str, Option(metavar="TEXT", help="Recorded, with who and when.")] = "",
    undo: Annotated[bool, Option("--undo", help="Let them back in.")] = False,
    listing: Annotated[bool, Option("--list", help="Only list what is excluded.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Leave images, clips or samples out of every later release."""
    from mm_assets.lineage.takedown.exclude import exclude, read_list
    from mm_assets.store.last_build import locate_store

    location = locate_store(flags(store=store))
    images, samples = read_list(file) if file else ([], [])
    images, samples = [*(image or ()), *images], [*(sample or ()), *samples]
    if listing == bool(images or video or samples):
        raise SettingsError(
            "Give --image, --video, --sample or a --file that has some; or else --list."
        )
    if listing:
        return _list(location, as_json)
    if not (undo or reason.strip()):
        raise SettingsError("Give a --reason. It is recorded in the store, and never published.")
    reason = printable(reason.strip())
    done = exclude(location, images, samples, reason, videos=video or (), undo=undo)
    if as_json:
        return print_json(asdict(done))
    for one in done.changed:
        say(f"{'No longer excluded' if undo else 'Excluded'}: {one.kind} {one.digest}")
    if done.unchanged:
        say(f"{done.unchanged:,} were excluded already.")
    say(f"Exclusions cover {counted(done.in_current, 'sample')} of the current release.")
    if done.refused:
        say(f"These releases list excluded samples, and do not open: {some(done.refused)}.")
    if done.near_copies:
        say("These near-copies stay, unless you exclude them too:", style="yellow")
        rows = [[one.sample_id, one.place, one.sha256] for one in done.near_copies]
        print_table(["sample", "row", "sha256"], rows)
    if done.unsearched:
        say(
            f"Near-copies could not be looked for in {some(done.unsearched)}. That takes the "
            "file itself, and the source of an undamaged release in format 2 or later.",
            style="yellow",
        )
    return say('The next build follows this. "mm-assets purge" removes the bytes.')


def _list(location: str, as_json: bool) -> None:
    from mm_assets.store.excluded import read_exclusions
    from mm_assets.store.store import Store

    active = list(read_exclusions(Store.existing(location)).active.values())
    if as_json:
        print_json(
            [{k: v for k, v in vars(x).items() if k not in ("signs", "names")} for x in active]
        )
    elif active:
        rows = [
            [x.kind, x.digest, f"{x.when:%Y-%m-%d %H:%M}", x.who, x.reason, "purged" * x.purged]
            for x in active
        ]
        print_table(["kind", "digest", "when (UTC)", "who", "reason", ""], rows)
    else:
        say("Nothing is excluded.")
