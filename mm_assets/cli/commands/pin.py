"""`mm-assets pin`."""

from typing import Annotated

from typer import Argument, Option

from mm_assets.cli.options import JsonOption, StoreOption, flags
from mm_assets.cli.output import print_json, print_table, say
from mm_assets.errors import SettingsError


def pin(
    name: Annotated[str | None, Argument(help="Without it, only list the pins.")] = None,
    release: Annotated[str | None, Argument(help="The current one by default.")] = None,
    remove: Annotated[bool, Option("--remove", help="Remove the pin.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Name a release, and keep it from gc."""
    from mm_assets.store.last_build import locate_store
    from mm_assets.store.pins import read_pins, remove_pin, write_pin
    from mm_assets.store.releases import find_id, release_ids
    from mm_assets.store.store import Store

    if remove and (name is None or release is not None):
        raise SettingsError("Give --remove a pin's name, and no release.")
    opened = Store.existing(locate_store(flags(store=store)))
    if name is not None and remove:
        remove_pin(opened, name)
    elif name is not None:
        write_pin(opened, name, find_id(opened, release))
    pins = read_pins(opened)
    if as_json:
        print_json(pins)
    elif pins:
        kept = release_ids(opened)
        rows = [[name, id_ + " (withdrawn)" * (id_ not in kept)] for name, id_ in pins.items()]
        print_table(["pin", "release"], rows)
    else:
        say("No release is pinned.")
