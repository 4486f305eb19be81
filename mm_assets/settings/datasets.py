"""The tables of the settings `datasets` and `eval_sets`."""

import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

DATASET = "default"
"""The dataset that the setting `source` names."""
NOT_INHERITED = ("source", "overlay", "image_root", "include", "layout", "columns")
_NAME = re.compile(r"[\w][\w.-]{0,99}")


class EvalTable(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    source: str = Field("", min_length=1)
    image_root: str = Field("", min_length=1)
    include: list[str] = []
    columns: dict[str, str] = {}
    prompt_template: str = ""
    reply_template: str = ""
    ignore_fields: list[str] = []


class DatasetTable(EvalTable):
    """A key that is left out has no value here: `Settings.of` decides."""

    overlay: str = Field("", min_length=1)
    layout: str = ""
    image_placeholder: str = Field("", min_length=1)
    caption_prompt: str = ""
    taught_turns: Literal["all", "last"] = "all"
    keep_columns: list[str] = []
    source_splits: bool = True
    where: str = ""
    weight: float = Field(1.0, ge=0)
    license: str = ""
    url: str = ""
    citation: str = ""


def checked_datasets(tables: dict[str, Any]) -> dict[str, dict[str, Any]]:
    for name in tables:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is no name of up to 100 letters, digits, dots and dashes")
    return {
        name: _checked(DatasetTable, name, tables[name], name != DATASET) for name in sorted(tables)
    }


def checked_eval_sets(sets: list[Any]) -> list[dict[str, Any]]:
    tables = ({"source": one} if isinstance(one, str) else one for one in sets)
    return [_checked(EvalTable, f"entry {n}", table, True) for n, table in enumerate(tables, 1)]


def _checked(kind: type[BaseModel], name: str, table: Any, needs_source: bool) -> dict[str, Any]:
    try:
        values = kind.model_validate(table).model_dump(exclude_unset=True)
    except ValueError as error:
        problem = error.errors()[0]  # type: ignore[attr-defined]
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            raise ValueError(
                f"{name} has the key {key!r}; it takes {', '.join(kind.model_fields)}"
            ) from None
        raise ValueError(f"{name}, {key}: {problem['msg'].removeprefix('Input ')}") from None
    if needs_source and "source" not in values:
        raise ValueError(f"{name} has no source")
    return values
