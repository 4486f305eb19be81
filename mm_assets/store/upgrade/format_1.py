"""Reads what format 1 wrote as format 2, in memory. Nothing here writes.

Everything in this file describes format 1, and so must never follow a change to today's code.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from mm_assets.conversation import Conversation, Media, Message, compact_json
from mm_assets.settings.datasets import DATASET
from mm_assets.store.records import Damaged, StoreRecord
from mm_assets.store.store import Store
from mm_assets.store.upgrade.row_ids import fields_ids_of

_STAGES: list[dict[str, Any]] = [
    {"name": "source_shards"},
    {"name": "graph_overlay", "after": "source_shards"},
    {"name": "validated_rows", "after": "graph_overlay"},
    {
        "name": "tokenized_rows",
        "after": "validated_rows",
        "contract": "tokenizer",
        "takes": ["rows"],
    },
    {
        "name": "encoded_cache",
        "after": "tokenized_rows",
        "contract": "encoder",
        "takes": ["images"],
    },
    {
        "name": "teacher_topk",
        "after": "tokenized_rows",
        "contract": "teacher",
        "takes": ["samples"],
    },
]
_IDS = "sample_id row group_id images_group_id"
_REJECTS = "sample_id shard row reason detail"
_COUNTS = "generated_images visual_positions selected_cap trace_problem_image_columns"
_TABLES = {
    "rows": f"{_IDS} question trace answer images trace_problem_image_columns",
    "samples": f"{_IDS} content_key sequence_length supervised_tokens {_COUNTS} "
    "image_columns image_keys",
    "images": "key sha256 steps grid positions",
    "manifest": "sample_id split group_id split_score config shard row cache_shard cache_index "
    f"sequence_length images {_COUNTS}",
    **dict.fromkeys(("row_rejects", "token_rejects", "rejects"), _REJECTS),
}
_LEDGER_SETTINGS = (
    "split_unit test_fraction min_test_groups max_test_groups "
    "validation_fraction min_validation_groups max_validation_groups"
)


class _Contract(StoreRecord):
    identity: dict[str, Any]


class _Provenance(StoreRecord):
    contracts: dict[str, _Contract]


def upgrade_release(store: Store, body: Mapping[str, Any]) -> dict[str, Any]:
    def identity_of(kind: str) -> Mapping[str, Any]:
        # A damaged contract is the audit's to name, and no reason not to read the release.
        with suppress(Damaged):
            return store.read_record(_Contract, contracts[kind]["name"]).identity
        with suppress(Damaged):
            provenance = store.read_record(_Provenance, f"releases/{body['id']}.provenance.json")
            return provenance.contracts[kind].identity
        return {}

    contracts = body["contracts"]
    types = {"bfloat16": "BF16", "float32": "F32"}
    outputs = {
        name: ("U8", [math.prod(one["shape"]) // 8])
        if one["dtype"] == "bits"
        else (types[one["dtype"]], one["shape"])
        for name, one in identity_of("encoder").get("outputs", {}).items()
    }
    sets = {"encoder": ("encoded_cache", "encoder", "images", "key", "positions", outputs)}
    if "teacher" in contracts:
        top = [identity_of("teacher").get("k", 0)]
        outputs = {
            "teacher_ids": ("I32", top),
            "teacher_logprobs": ("F16", top),
            "teacher_other_logprob": ("F16", []),
        }
        columns = ("samples", "content_key", "supervised_tokens")
        sets["teacher"] = ("teacher_topk", "teacher", *columns, outputs)
    fields = ("stage", "contract", "table", "key_column", "rows_column", "outputs")
    return {
        **body,
        "partitions": [
            {**one, "key": one["shard"], "layout": "zebra"} for one in body["partitions"]
        ],
        "description": {
            "stages": [s for s in _STAGES if s.get("contract", "encoder") in contracts],
            "tables": {name: columns.split() for name, columns in _TABLES.items()},
            "id_scheme": "sha256-of-config-shard-row",
            "feature_sets": {n: dict(zip(fields, one, strict=True)) for n, one in sets.items()},
            "manifest_reads": ["samples", "row_rejects", "token_rejects"],
            "ledger_settings": _LEDGER_SETTINGS.split(),
        },
    }


def with_later_columns(
    table: pa.Table, columns: Sequence[str], records: Iterable[Mapping[str, Any]]
) -> pa.Table:
    """Of `samples` or a manifest. `records` has one for each row, and is read only if need be."""
    found = {name: table[name] for name in table.column_names}
    if missing := [name for name in columns if name not in (*found, "dataset")]:
        rows = list(map(_later_columns, records))
        found |= {name: pa.array([row[name] for row in rows], pa.string()) for name in missing}
    if "dataset" in columns and "dataset" not in found:
        found["dataset"] = pa.repeat(DATASET, table.num_rows)
    return pa.table({name: found[name] for name in columns})


def _later_columns(record: Mapping[str, Any]) -> dict[str, str]:
    pictures = (Media("", sha256=i["sha256"]) for i in record["preprocessing"]["images"])
    prompt_id, images_prompt_id = Conversation.from_json(record, pictures).prompt_ids
    return {
        "content_id": record["content_id"],
        "metadata": "{}",
        "prompt_id": prompt_id,
        "images_prompt_id": images_prompt_id,
    }


def upgrade_row(row: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """A row with today's columns, from the record of its sample."""
    media = {one["key"]: {n: v for n, v in one.items() if n != "role"} for one in row["media"]}
    return {
        **row,
        **_later_columns(record),
        "fields_id": fields_ids_of(row)[0],
        "conversation": compact_json(Conversation.from_json(record, ()).as_json()),
        "media": [media[one["key"]] for one in record["preprocessing"]["images"]],
    }


def upgrade_sample_row(row: dict[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """A row of `samples` in any format, with today's columns."""
    return row if "content_id" in row else row | _later_columns(record)


def upgrade_sample(
    record: dict[str, Any], length: int, pad_runs: list[list[int]], positions: list[int]
) -> dict[str, Any]:
    """Format 1 had a question and a reply, and left each image's positions to its grid."""
    messages = tuple(
        Message(role, tuple(e.get("text", e.get("index")) for e in events), role == "assistant")
        for role, events in record.pop("trajectory").items()
    )
    images = tuple(Media(i["key"], sha256=i["sha256"]) for i in record["preprocessing"]["images"])
    conversation = Conversation(messages, images, reply_apart=True)
    runs = iter(pad_runs)
    image_spans: list[list[list[int]]] = []
    for left in positions:
        image_spans.append(spans := [])
        while left > 0 and (run := next(runs, None)):
            spans.append(run)
            left -= run[1] - run[0]
    return {
        **conversation.as_json(),
        "content_id": conversation.content_id,
        "reply_spans": [[record.pop("prefix_length"), length]],
        "image_spans": image_spans,
        **record,
    }
