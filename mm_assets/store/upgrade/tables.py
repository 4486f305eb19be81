"""Reads the tables and tokens of formats 1 and 2, which knew only pictures, as in format 3."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mm_assets.conversation import Conversation, Message, Request, compact_json

_RENAMED = {"images": "media", "image_columns": "media_names", "image_keys": "feature_keys"}
_FORMER = {new: old for old, new in _RENAMED.items()}
_RENAMED_TENSORS = {"image_grid_thw": "grids", "image_entries": "entries"}
_TEXTS = ("question", "trace", "answer")
"""What format 1 had in place of a conversation."""
_IMAGES = ["key", "sha256", "steps", "grid", "positions"]
"""The table that `requests` replaced."""
NO_CLIPS = {"videos": 0, "video_seconds": 0.0}
"""What their samples and manifests lack."""


def requests_name(files: Container[str]) -> str:
    """Among the files of a release's partition or a receipt, whose id or key hashes their names."""
    return "requests" if "requests" in files else "images"


def upgrade_columns(table: str, columns: Sequence[str]) -> list[str]:
    """As a release describes them. The manifest's `images` is a count, and kept its name."""
    return [_RENAMED.get(n, n) if table in ("rows", "samples") else n for n in columns]


def stored_columns(schema: pa.Schema, columns: Sequence[str] | None) -> list[str] | None:
    """What to read of a file to have these columns. A name may lead into a nested column."""
    if columns is None or (schema.names == _IMAGES and not set(columns) <= set(_IMAGES)):
        return None
    columns = [name for name in columns if name in schema.names or name not in NO_CLIPS]
    if not _has_old_names(schema):
        return columns
    if "question" in schema.names and "conversation" in columns:
        columns = [*(name for name in columns if name != "conversation"), *_TEXTS]
    parts = (column.partition(".") for column in dict.fromkeys(columns))
    return [_FORMER.get(name, name) + dot + rest for name, dot, rest in parts]


def upgrade_table(schema: pa.Schema, table: pa.Table, columns: Sequence[str] | None) -> pa.Table:
    """`table` is the `stored_columns` of some rows of a file that has `schema`."""
    if table.column_names == _IMAGES:
        requests = _requests(table)
        return requests if columns is None else requests.select(columns)
    for name, none in NO_CLIPS.items() if "sequence_length" in schema.names else ():
        if name not in schema.names and (columns is None or name in columns):
            table = table.append_column(name, pa.repeat(none, table.num_rows))
    if not _has_old_names(schema):
        return table
    found = {_RENAMED.get(name, name): table[name] for name in table.column_names}
    if "media" in found:
        found["media"] = _media(found["media"].combine_chunks())
    if found.keys() >= set(_TEXTS):
        texts = (found[name].to_pylist() for name in _TEXTS)
        found["conversation"] = pa.array(map(_conversation, *texts), pa.string())
    return pa.table(found)


def upgrade_tensors(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Those of a tokens file. Format 1 had no rejected sides."""
    found = {_RENAMED_TENSORS.get(name, name): tensor for name, tensor in tensors.items()}
    if "rejected_labels" not in found:
        found["rejected_input_ids"] = found["rejected_labels"] = found["labels"][:0]
        found["starts"] = np.pad(found["starts"], ((0, 0), (0, 1)))
    return found


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """A sample's, which held what is worked out on reading."""
    if "target_render" in record:
        record["target"] = [record.pop("target_render")]
        record.pop("source_anomalies")
    return record


def _has_old_names(schema: pa.Schema) -> bool:
    older = (schema.metadata or {}).get(b"mm_assets_format") in (b"1", b"2")
    return older and "images_group_id" in schema.names


def _conversation(question: str, trace: str, answer: str) -> str:
    """Its words, to search and compare. Its references to pictures stay text."""
    reply = Message("assistant", (f"{trace} {answer}",), taught=True)
    return compact_json(Conversation((Message("user", (question,)), reply)).as_json())


def _media(cells: pa.ListArray) -> pa.ListArray:
    names = ["sketch" if field.name == "looks" else field.name for field in cells.type.value_type]
    fields = dict(zip(names, cells.values.flatten(), strict=True))
    if {"key", "pixels_sha256"} <= fields.keys() and "sketch" not in fields:  # Format 1.
        fields["sketch"] = pa.nulls(len(cells.values), pa.string())
        fields["generated"] = fields["pixels_sha256"].is_null()
    media = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return pa.ListArray.from_arrays(cells.offsets, media)


def _requests(images: pa.Table) -> pa.Table:
    def parameters(image: Mapping[str, Any]) -> str:
        steps = [list(step.values()) for step in image["steps"]]
        # The setting `decode` was hashed and not stored, so the key tells which it was.
        for decode in ("plain", "visual"):
            recipe = {"decode": decode, "steps": steps}
            request = Request("image", image["sha256"], recipe, image["grid"], image["positions"])
            if request.key == image["key"]:
                break
        return str(request.stored()["parameters"])

    return pa.table(
        {
            "key": images["key"],
            "kind": pa.repeat("image", len(images)),
            "input_digest": images["sha256"],
            "parameters": pa.array(map(parameters, images.to_pylist()), pa.string()),
            "grid": images["grid"],
            "positions": images["positions"],
        }
    )
