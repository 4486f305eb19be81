"""The settings that a store remembers.

The UI, the automation and the audit start from those of the last build that published, so as not
to undo it. Those of the last attempt only lead `report` and `gc` to its unreleased work.
"""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from mm_assets.errors import StoreError
from mm_assets.settings.fields import DEFAULT_STORE, Settings
from mm_assets.settings.resolution import (
    FILE_VARIABLE,
    Layer,
    Origin,
    Resolved,
    environment_layer,
    file_layer,
    find_file,
    flag_layer,
    merge,
)
from mm_assets.store.records import FORMAT, require_known_format
from mm_assets.store.store import Store

LAST_BUILD = "last-build.toml"
LAST_ATTEMPT = "last-attempt.toml"


def save_settings(store: Store, name: str, resolved: Resolved) -> None:
    origins = {n: "flag" if o == "launchpad" else o for n, o in resolved.origins.items()}
    # The store's own location is left out, so that a copy of the store refers to itself.
    document = {
        "format": FORMAT,
        **({"settings_file": str(resolved.file)} if resolved.file else {}),
        "settings": resolved.settings.model_dump(exclude={"store"}, exclude_none=True),
        "origins": {setting: origin for setting, origin in origins.items() if setting != "store"},
    }
    data = tomli_w.dumps(document).encode()
    if store.read(name) != data:
        store.files.write(name, data)


def locate_store(flags: Mapping[str, Any]) -> str:
    """The store that flags, the environment or `mm-assets.toml` name, or the default one."""
    layers = [file_layer(find_file()), environment_layer(), flag_layer(flags)]
    named = [layer.values["store"] for layer in layers if "store" in layer.values]
    return merge([Layer("flag", {"store": [DEFAULT_STORE, *named][-1]})], None).settings.store


def resume_settings(
    flags: Mapping[str, Any], file: Path | None = None, *, by_hand: bool = False
) -> Resolved:
    """The last build's settings, under `flags`.

    A settings file outranks all that the last build did not take from flags, so an edit to it
    reaches the next scheduled rebuild. Work `by_hand` on a store that has published nothing goes
    on from the last attempt.
    """
    store = Store(location := locate_store(flags))
    saved = _read(store, LAST_BUILD) or (_read(store, LAST_ATTEMPT) if by_hand else {})
    origins, values = saved.get("origins", {}), saved.get("settings", {})

    def saved_layer(origin: Origin) -> Layer:
        # TOML has no null: a name with an origin and no value was unset on purpose.
        names = [n for n in {**values, **origins} if origins.get(n, "default") == origin]
        known = {n: field for n, field in Settings.model_fields.items() if n in names}
        # What an earlier format saved as the default of such a setting is now worked out.
        kept = [n for n, field in known.items() if origin != "default" or field.default is not None]
        return Layer(origin, {n: values.get(n) for n in kept})

    if file is None:
        file = Path(saved["settings_file"]) if "settings_file" in saved else None
        file = file if file and file.is_file() and FILE_VARIABLE not in os.environ else find_file()
    return merge(
        [
            saved_layer("default"),
            saved_layer("environment"),
            file_layer(file) if file else saved_layer("file"),
            environment_layer(),
            saved_layer("flag"),
            flag_layer({**flags, "store": location}),
        ],
        file,
    )


def saved_settings(store: Store) -> Settings | None:
    """Exactly what the last attempt ran with, whatever has been edited since."""
    values = (_read(store, LAST_ATTEMPT) or _read(store, LAST_BUILD)).get("settings")
    if values is None:
        return None
    known = {name: value for name, value in values.items() if name in Settings.model_fields}
    return merge([Layer("default", {**known, "store": store.location})], None).settings


def _read(store: Store, name: str) -> dict[str, Any]:
    data = store.read(name)
    if data is None:
        return {}
    try:
        saved = tomllib.loads(data.decode())
    except ValueError as error:
        raise StoreError(
            f"{store.location}/{name} is not readable TOML: {error}. "
            'Mend it, or run "mm-assets build", which writes it anew.'
        ) from None
    require_known_format(saved.get("format", FORMAT), name)
    return saved
