"""Names for releases, which also keep them from `gc`. A pin is a file that holds the id."""

import re

from mm_assets.errors import SettingsError, StoreError
from mm_assets.store.store import Store

PINS = "pins"
_NAME = re.compile(r"(?!current$|[0-9a-f]+$)[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


def write_pin(store: Store, name: str, release_id: str) -> None:
    if not _NAME.fullmatch(name):
        raise SettingsError(
            f"{name!r} cannot name a pin. Use up to 100 letters, digits, dots, dashes and "
            "underscores that are not `current` and could not be the start of an id."
        )
    data = f"{release_id}\n".encode()
    if not store.files.swap(f"{PINS}/{name}", None, data) and pinned(store, name) != release_id:
        raise StoreError(
            f"{name} already pins release {pinned(store, name)}. Remove that pin first."
        )


def remove_pin(store: Store, name: str) -> None:
    if name not in _names(store):
        raise StoreError(f'{store.location} has no pin {name!r}. "mm-assets pin" lists them.')
    store.files.delete(f"{PINS}/{name}")


def pinned(store: Store, name: str) -> str | None:
    data = store.read(f"{PINS}/{name}") if _NAME.fullmatch(name) else None
    if data is not None and not re.fullmatch(rb"[0-9a-f]{16}\n", data):
        raise StoreError(
            f'{PINS}/{name} does not hold a release id. Run "mm-assets pin {name} --remove", and '
            "pin the release again."
        )
    return None if data is None else data.decode().strip()


def read_pins(store: Store) -> dict[str, str]:
    return {name: found for name in _names(store) if (found := pinned(store, name))}


def _names(store: Store) -> list[str]:
    return [name.removeprefix(f"{PINS}/") for name in store.files.list(PINS)]
