"""`mm-assets init`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from mm_assets.cli.options import JsonOption, with_settings
from mm_assets.cli.output import print_json, say
from mm_assets.settings.fields import MODELS, PLACES
from mm_assets.settings.resolution import (
    GROUPS,
    SETTINGS_FILE,
    WORKSPACE,
    describe,
    flag_layer,
    merge,
)

_INSTANCE = """\
# Read by `dagster dev` in this folder. It shares the store's history, so runs of
# `mm-assets build` show there too. Change the folders if you move the store.
telemetry:
  enabled: false
storage:
  sqlite:
    base_dir: {home}
local_artifact_storage:
  module: dagster._core.storage.root
  class: LocalArtifactStorage
  config:
    base_dir: {home}
compute_logs:
  module: dagster._core.storage.local_compute_log_manager
  class: LocalComputeLogManager
  config:
    base_dir: {logs}
"""


@with_settings
def init(given: dict[str, Any], as_json: JsonOption = False) -> None:
    """Write mm-assets.toml, workspace.yaml and dagster.yaml here. Existing files are kept."""
    from mm_assets.store.last_build import locate_store
    from mm_assets.store.store import Store

    home = _near(str(Store(locate_store(given)).files.local_folder / "dagster"))
    files = {
        SETTINGS_FILE: _settings_file(merge([flag_layer(given)], None).settings.pick(*given)),
        "workspace.yaml": WORKSPACE,
        "dagster.yaml": _INSTANCE.format(home=json.dumps(home), logs=json.dumps(f"{home}/storage")),
    }
    kept = [name for name in files if Path(name).exists()]
    written = [name for name in files if name not in kept]
    for name in written:
        Path(name).write_text(files[name], encoding="utf-8")
    if as_json:
        print_json({"written": written, "kept": kept})
        return
    for name in files:
        say(f"Kept {name}, which exists already." if name in kept else f"Wrote {name}.")
    say('Check the settings in mm-assets.toml, then run "mm-assets plan" and "mm-assets build".')


def _settings_file(chosen: Mapping[str, Any]) -> str:
    lines = [
        "# Settings for mm-assets. MM_ASSETS_* variables and flags outrank them.",
        "# Paths count from this file's folder. A commented value is the default.",
    ]
    for title, group in GROUPS.items():
        lines += ["", f"## The {title} settings"]
        for name, field in group.model_fields.items():
            lines += ["", f"# {describe(name)}"]
            if (value := chosen.get(name)) is not None:
                place = name in (*PLACES, *MODELS)
                lines.append(f"{name} = {_toml(_near(value) if place else value)}")
            else:
                lines.append(
                    f"# {name} =" + ("" if field.default is None else f" {_toml(field.default)}")
                )
    return "\n".join(lines) + "\n"


def _near(location: str) -> str:
    inside = os.path.isabs(location) and Path(location).is_relative_to(Path.cwd())
    return f"./{Path(location).relative_to(Path.cwd())}" if inside else location


def _toml(value: Any) -> str:
    """On one line, which tomli_w does not offer for lists and tables."""
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_toml(k)} = {_toml(v)}' for k, v in value.items())}}}"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip("\n")
