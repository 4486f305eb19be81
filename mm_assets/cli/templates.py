"""The files that `mm-assets init` writes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel

from mm_assets.settings.fields import (
    MODELS,
    PLACES,
    GpuSettings,
    ModelSettings,
    SourceSettings,
    StoreSettings,
)
from mm_assets.settings.resolution import SETTINGS_FILE, flag_layer, merge
from mm_assets.store.last_build import locate_store
from mm_assets.store.store import Store

_GROUPS: dict[str, type[BaseModel]] = {
    "Source": SourceSettings,
    "Model": ModelSettings,
    "Store, splits and automation": StoreSettings,
    "Devices": GpuSettings,
}
_EXAMPLES = {
    "source": "data/train.json",
    "layout": "messages",
    "where": "sequence_length <= 4096",
    "prompt_template": "{{ context }} {{ question }}",
    "reply_template": "The answer is {{ answer }}.",
    "image_root": "images",
    "keep_columns": ["id", "source"],
    "source_splits": False,
    "profile": "checkpoint",
    "feature_dtype": "int8",
    "image_splitting": True,
    "overlay": "Graph-Algorithms",
    "max_source_shards": 2,
    "revision": "main",
    "max_sequence_length": 4096,
    "min_pixels": 65536,
    "max_pixels": 1048576,
    "system_prompt": "Think step by step.",
    "teacher_model": "HuggingFaceTB/SmolVLM-500M-Instruct",
    "teacher_revision": "main",
    "reference_model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "reference_revision": "main",
    "max_reject_fraction": 0.05,
    "pages_url": "https://reports.example.com/cache",
    "dask_scheduler": "tcp://scheduler:8786",
}
_WORKSPACE = """\
# Tells `dagster dev` where the assets are.
load_from:
  - python_module:
      module_name: mm_assets.definitions
      location_name: mm_assets
"""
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


def project_files(flags: Mapping[str, Any]) -> dict[str, str]:
    settings = merge([flag_layer(flags)], None).settings
    home = _near(str(Store(locate_store(flags)).files.local_folder / "dagster"))
    return {
        SETTINGS_FILE: _settings_file(settings.pick(*flags)),
        "workspace.yaml": _WORKSPACE,
        "dagster.yaml": _INSTANCE.format(home=json.dumps(home), logs=json.dumps(f"{home}/storage")),
    }


def _settings_file(chosen: Mapping[str, Any]) -> str:
    lines = [
        "# Settings for mm-assets. MM_ASSETS_* variables and flags outrank them.",
        "# Paths count from this file's folder. A commented value is the default, or an example",
        "# where the setting is unset by default.",
    ]
    for title, group in _GROUPS.items():
        lines += ["", f"## {title}"]
        for name, field in group.model_fields.items():
            unset = " Unset by default." if field.default is None else ""
            lines += ["", f"# {field.description}{unset}"]
            if (value := chosen.get(name)) is not None:
                place = name in (*PLACES, *MODELS)
                lines.append(f"{name} = {_toml(_near(value) if place else value)}")
            else:
                shown = _EXAMPLES.get(name, "") if unset else field.default
                lines.append(f"# {name} = {_toml(shown)}")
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
