"""One cache's place in Dagster: its names, and where its settings come from."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dagster as dg

from mm_assets.errors import SettingsError
from mm_assets.settings.fields import DEFAULT_STORE, Settings
from mm_assets.settings.resolution import (
    UI_VARIABLE,
    Layer,
    Resolved,
    file_layer,
    find_file,
    flag_layer,
    merge,
)
from mm_assets.store.last_build import LAST_BUILD, locate_store, resume_settings
from mm_assets.store.store import Store


@dataclass(frozen=True)
class Namespace:
    prefix: str | None = None
    file: Path | None = None

    def __post_init__(self) -> None:
        if self.prefix is not None and not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", self.prefix):
            raise SettingsError(
                f"The prefix {self.prefix!r} must be a letter, then letters, digits or underscores."
            )

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([self.prefix, asset] if self.prefix else asset)

    def name(self, name: str) -> str:
        return f"{self.prefix}_{name}" if self.prefix else name

    @property
    def partitions(self) -> str:
        return self.name("mm_assets_shards")

    def shown(self, instance: dg.DagsterInstance, asset: str) -> dict[str, Any]:
        """The metadata of the asset's last materialization, if it has one."""
        event = instance.get_latest_materialization_event(self.key(asset))
        made = event.asset_materialization if event else None
        return {name: one.value for name, one in made.metadata.items()} if made else {}

    def resolve(self, launchpad: Mapping[str, Any] | None = None) -> Resolved:
        """A run by hand has a launchpad, if only an empty one. The automation has none."""
        # The launchpad shows what is unset as empty.
        optional = {name for name, field in Settings.model_fields.items() if field.default is None}
        typed = {n: None if v == "" and n in optional else v for n, v in (launchpad or {}).items()}
        by_hand, given = launchpad is not None, flag_layer(typed, "launchpad")
        store = self._store(given.values)
        options = {} if self.file or self.prefix else json.loads(os.environ.get(UI_VARIABLE, "{}"))
        if options and not by_hand and Store(store).read(LAST_BUILD) is not None:
            options = {}
        base = resume_settings(options | {"store": store}, self.file, by_hand=by_hand)
        values = base.settings.model_dump()
        # What is left as it was shown keeps its origin, so that edits to the file still reach it.
        changes = {name: value for name, value in given.values.items() if value != values[name]}
        merged = merge([Layer("default", values), replace(given, values=changes)], base.file)
        return replace(merged, origins={**base.origins, **merged.origins})

    def _store(self, given: Mapping[str, Any]) -> str:
        """A cache with its own file or prefix has its own store, whatever the environment says."""
        if "store" in given or not (self.file or self.prefix):
            return locate_store({"store": given["store"]} if "store" in given else {})
        file = self.file or find_file()
        own = DEFAULT_STORE if self.file else f"{DEFAULT_STORE}-{self.prefix}"
        folder = file.parent if file else Path.cwd()
        return locate_store({"store": file_layer(file).values.get("store", str(folder / own))})
