"""The settings that a store remembers.

The UI, the automation and the audit start from those of the last build that published, so as not
to undo it. Those of the last attempt only lead `report` and the UI to its unreleased work.
"""

import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from mm_assets.errors import StoreError
from mm_assets.settings.fields import DEFAULT_STORE, SPLIT_SETTINGS, Settings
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
    resolve,
)
from mm_assets.store.records import FORMAT, require_known_format
from mm_assets.store.store import Store

LAST_BUILD = "last-build.toml"
LAST_ATTEMPT = "last-attempt.toml"
_HOLDING_OUT = (*SPLIT_SETTINGS, "source_splits", "eval_sets")
_OUTSIDE_FILE: tuple[Origin, ...] = ("environment", "flag")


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


def build_settings(flags: Mapping[str, Any]) -> Resolved:
    """Those of a build by hand, which keeps how the last one held rows out unless it names others.

    A flag that is forgotten once would otherwise put test rows into `train`. Where nothing names a
    source, all of the last build's settings are kept.
    """
    if not _has_source(given := resolve(flags)):
        repeated = resume_settings(flags, given.file, by_hand=True)
        if _has_source(repeated):
            return replace(repeated, repeats=True)
    saved = _read(Store(given.settings.store), LAST_BUILD)
    # A line that is taken out of the settings file ends its setting. Another folder does not.
    origins = _OUTSIDE_FILE if given.file else ("file", *_OUTSIDE_FILE)
    last = [_layer(saved, origin, _HOLDING_OUT) for origin in origins]
    resolved = resolve(flags, last)
    changed = {
        name: old
        for layer in last
        for name, old in layer.values.items()
        if old != getattr(given.settings, name)
    }
    return replace(
        resolved,
        kept={name: old for name, old in changed.items() if name not in given.origins},
        ended={name: old for name, old in changed.items() if given.origins.get(name) == "file"},
    )


def resume_settings(
    flags: Mapping[str, Any], file: Path | None = None, *, by_hand: bool = False
) -> Resolved:
    """The last build's settings, under `flags`.

    A settings file outranks all that the last build did not take from flags, so an edit to it
    reaches the next scheduled rebuild. Work `by_hand` on a store that has published nothing goes
    on from the last attempt, but only where the file is silent, since that attempt may have failed.
    """
    store = Store(location := locate_store(flags))
    published = _read(store, LAST_BUILD)
    saved = published or (_read(store, LAST_ATTEMPT) if by_hand else {})
    if file is None:
        file = Path(saved["settings_file"]) if "settings_file" in saved else None
        file = file if file and file.is_file() and FILE_VARIABLE not in os.environ else find_file()
    return merge(
        [
            _layer(saved, "environment"),
            _layer(saved, "flag"),
            file_layer(file) if file else _layer(saved, "file"),
            environment_layer(),
            _layer(published, "flag"),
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


def saved_source(store: Store, name: str) -> str | None:
    return _read(store, name).get("settings", {}).get("source")


def _has_source(resolved: Resolved) -> bool:
    settings = resolved.settings
    return bool(settings.source or any("source" in one for one in settings.datasets.values()))


def _layer(
    saved: Mapping[str, Any], origin: Origin, names: Iterable[str] = Settings.model_fields
) -> Layer:
    # TOML has no null: a name with an origin and no value was unset on purpose.
    origins, values = saved.get("origins", {}), saved.get("settings", {})
    return Layer(origin, {name: values.get(name) for name in names if origins.get(name) == origin})


def _read(store: Store, name: str) -> dict[str, Any]:
    data = store.read(name)
    if data is None:
        return {}
    try:
        saved = tomllib.loads(data.decode())
    except ValueError as error:
        raise StoreError(
            f"{store.location}/{name} is not readable TOML: {error}. "
            'Mend it; or delete it, and run "mm-assets build" with all of your settings.'
        ) from None
    require_known_format(saved.get("format", FORMAT), name)
    return saved
