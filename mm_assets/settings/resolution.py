"""Layers of values (file, environment, flags) merged into one validated `Settings`."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError

from mm_assets.errors import SettingsError
from mm_assets.settings import fields
from mm_assets.settings.fields import DEFAULT_STORE, MODELS, PLACES, Settings, is_url

SETTINGS_FILE = "mm-assets.toml"
ENVIRONMENT_PREFIX = "MM_ASSETS_"
FILE_VARIABLE = "MM_ASSETS_SETTINGS"
"""Names a settings file to read in place of that one."""
UI_VARIABLE = "MM_ASSETS_UI_OPTIONS"
"""The settings that `mm-assets ui` was given, as JSON, for the runs that it starts."""
WORKSPACE = """\
# Tells `dagster dev` where the assets are.
load_from:
  - python_module:
      module_name: mm_assets.definitions
      location_name: mm_assets
"""
"""`init` and `ui` name one location, so that both see the same state of each sensor."""
GROUPS: dict[str, type[BaseModel]] = {
    "source": fields.SourceSettings,
    "model": fields.ModelSettings,
    "store": fields.StoreSettings,
    "gpu": fields.GpuSettings,
}
"""As the launchpad and a new settings file list them."""

Origin = Literal["default", "file", "environment", "flag", "launchpad"]


@dataclass(frozen=True)
class Layer:
    origin: Origin
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Resolved:
    settings: Settings
    origins: Mapping[str, Origin]
    """Where each setting that is not a default came from."""
    file: Path | None
    kept: Mapping[str, Any] = field(default_factory=dict)
    """The settings that only the store's last build gave."""
    ended: Mapping[str, Any] = field(default_factory=dict)
    """How the last build's flags held rows out, where the settings file says otherwise."""
    repeats: bool = False
    """Whether nothing named a source, so that the last build's settings were taken up."""


def resolve(flags: Mapping[str, Any], under: Iterable[Layer] = ()) -> Resolved:
    """`mm-assets.toml` in the working folder, then `MM_ASSETS_*`, then `flags`."""
    file = find_file()
    return merge([*under, file_layer(file), environment_layer(), flag_layer(flags)], file)


def merge(layers: Iterable[Layer], file: Path | None) -> Resolved:
    values: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    for layer in layers:
        values.update(layer.values)
        origins.update(dict.fromkeys(layer.values, layer.origin))
    try:
        settings = Settings(**values)
    except ValidationError as error:
        raise SettingsError(_explain(error, origins)) from None
    settings = settings.model_copy(update={"store": _locate(settings.store, Path.cwd())})
    return Resolved(settings, {n: o for n, o in origins.items() if o != "default"}, file)


def find_file() -> Path | None:
    if named := os.environ.get(FILE_VARIABLE):
        return Path(named).expanduser().absolute()
    path = Path(SETTINGS_FILE).absolute()
    return path if path.is_file() else None


def file_layer(path: Path | None) -> Layer:
    if path is None:
        return Layer("file", {})
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"{path} is not readable TOML: {error}") from None
    if path != Path(SETTINGS_FILE).absolute():
        # One file is one store, from whichever folder it is named.
        own = DEFAULT_STORE if path.name == SETTINGS_FILE else f"{DEFAULT_STORE}-{path.stem}"
        values.setdefault("store", own)
    return Layer("file", _read(values, str(path), path.parent))


def environment_layer() -> Layer:
    values = {
        name.removeprefix(ENVIRONMENT_PREFIX).lower(): value
        for name, value in os.environ.items()
        if name.startswith(ENVIRONMENT_PREFIX)
        and not name.startswith(("MM_ASSETS_TEST_DATA", FILE_VARIABLE, UI_VARIABLE))
    }
    return Layer("environment", _read(values, f"the {ENVIRONMENT_PREFIX}* variables", Path.cwd()))


def flag_layer(flags: Mapping[str, Any], origin: Origin = "flag") -> Layer:
    return Layer(origin, _read(flags, "the options", Path.cwd()))


def describe(name: str) -> str:
    setting = Settings.model_fields[name]
    kind = setting.annotation
    choices = f" One of {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
    default = "unset" if setting.default is None else json.dumps(setting.default)
    return f"{setting.description}{choices} Default: {default}."


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise SettingsError(f"--set takes KEY=VALUE, but {name!r} has no value.")
        if values.setdefault(name.strip(), value) != value:
            raise SettingsError(f"--set gives {name.strip()} twice. Give it one value.")
    return values


def require_known(names: Iterable[str], where: str) -> None:
    for name in names:
        if name not in Settings.model_fields:
            nearest = difflib.get_close_matches(name.lower(), Settings.model_fields, 1, 0)[0]
            raise SettingsError(f"Unknown setting {name!r} in {where}. Did you mean {nearest!r}?")


def _read(values: Mapping[str, Any], where: str, folder: Path) -> dict[str, Any]:
    """Checks names, parses typed text, and makes paths absolute from `folder`."""
    require_known(values, where)
    read = {}
    for name, value in values.items():
        read[name] = _parse(name, value, folder) if isinstance(value, str) else value
        if name == "datasets" and isinstance(read[name], dict):
            read[name] = {key: _located(table, folder) for key, table in read[name].items()}
        if name == "eval_sets" and isinstance(read[name], list):
            tables = ({"source": one} if isinstance(one, str) else one for one in read[name])
            read[name] = [_located(table, folder) for table in tables]
    return read


def _located(table: Any, folder: Path) -> Any:
    if not isinstance(table, dict):
        return table
    places = [name for name in PLACES if isinstance(table.get(name), str)]
    return table | {name: _parse(name, table[name], folder) for name in places}


def _parse(name: str, text: str, folder: Path) -> Any:
    setting = Settings.model_fields[name]
    kinds = set(map(get_origin, (setting.annotation, *get_args(setting.annotation))))
    if kinds & {list, dict}:
        return _parse_collection(name, text, dict in kinds)
    if not text.strip():
        return text
    if name in PLACES:
        if re.match(r"[A-Za-z][\w+.-]+(::|:/(?!/))", text):
            # It would pass for a folder. The value is left out, as it may hold a secret.
            raise SettingsError(
                f"Setting {name} is neither a path nor a plain URL such as s3://bucket/folder."
            )
        return _locate(text, folder)
    if name in MODELS:
        is_folder = text.startswith((".", "/", "~")) or (folder / text).is_dir()
        return _locate(text, folder) if is_folder else text
    if setting.default is None and str not in get_args(setting.annotation):
        return None if text.lower() in ("none", "null") else text
    return text


def _parse_collection(name: str, text: str, mapping: bool) -> Any:
    if text.lstrip().startswith("{" if mapping else ('["', "[{", "[]", "[ ")):
        try:
            return json.loads(text)
        except ValueError as error:
            raise SettingsError(f"Setting {name} is not valid JSON: {error}.") from None
    parts = [part.strip() for part in text.split(",") if part.strip()]
    if mapping and not all("=" in part for part in parts):
        raise SettingsError(f"Setting {name} takes a=b,c=d or a JSON object, not {text!r}.")
    return dict(part.split("=", 1) for part in parts) if mapping else parts


def _locate(location: str, folder: Path) -> str:
    location = location.removeprefix("file://")
    if is_url(location):
        return location.rstrip("/")
    return os.path.abspath(folder / os.path.expanduser(location))


def _explain(error: ValidationError, origins: Mapping[str, Origin]) -> str:
    # The value is left out on purpose: a refused location may hold a secret.
    lines = []
    for problem in error.errors():
        cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if problem["loc"]:
            name = str(problem["loc"][0])
            lines.append(f"Setting {name} (from the {origins.get(name, 'default')}): {cause}.")
        else:
            lines.append(f"The settings disagree: {cause}.")
    return "\n".join(lines)
