"""What the UI shows of each asset. It plots every number over partitions or over time."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import dagster as dg
import pyarrow as pa

from mm_assets.pipeline.rejects import all_reasons, reject_rate
from mm_assets.report.card.facts import gather_facts
from mm_assets.sources.identity import parse_partition_key
from mm_assets.store.contract import Contract
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.formats import tables
from mm_assets.store.formats.tables import SPLITS
from mm_assets.store.pages import release_url, shard_url
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import Damaged
from mm_assets.store.references import read_references
from mm_assets.store.releases import Provenance
from mm_assets.store.store import Store

_SCHEMA = "dagster/column_schema"
_SHARD_ROWS = "dagster/partition_row_count"
_REJECTS_LISTED = 50
# A reject's detail quotes whatever it takes from its row.
_QUOTED = re.compile(r"""(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=fails with ).*""")
_TABLES = {"validated_rows": tables.ROWS, "tokenized_rows": tables.SAMPLES}


def stage(store: Store, key: str, receipt: Receipt) -> dict[str, Any]:
    stage, shown = receipt.spec.stage, dict(receipt.summary)
    if stage == "source_shards":
        shown |= {_SCHEMA: _schema(shown.pop("columns")), _SHARD_ROWS: shown["rows"]}
    elif stage == "graph_overlay":
        shown = shown or {"overlay": "not needed"}
    elif stage == "eval_overlap":
        # Only counts, since any text might quote a row.
        shown = {name: value for name, value in shown.items() if isinstance(value, int)}
    elif stage in _TABLES:
        # Their names may quote a row.
        shown.pop("warnings", None)
        reasons, rows = shown.pop("reasons"), shown["accepted"] + shown["rejected"]
        purged = (
            tables.read_table(store, file).num_rows
            if (file := receipt.outputs.get("purged"))
            else 0
        )
        samples = dg.MetadataValue.url(shard_url(store, key, receipt=receipt.spec.key))
        shown |= {
            _SHARD_ROWS: shown["accepted"],
            "purged": purged or None,
            "reject_rate": round(reject_rate(shown["accepted"] + purged, shown["rejected"]), 4),
            "rejects_by_reason": _reasons(reasons),
            "rows_per_second": _rate(rows, receipt.run_info.seconds),
            "preview": samples if stage == "tokenized_rows" else None,
            **_rejects(store, key, receipt),
            _SCHEMA: _arrow_schema(_TABLES[stage]),
        }
    else:
        unit = "images" if stage == "encoded_cache" else "samples"
        outputs = {name: f"{kind} {shape}" for name, (kind, *shape) in shown.pop("schema").items()}
        clips, seconds = shown.get("videos_computed", 0), shown["model_seconds"]
        shown |= {
            f"{unit}_per_second": _rate(shown["computed"] - clips, seconds),
            "videos_per_second": _rate(clips, seconds),
            "device": receipt.run_info.device,
            **_feature_bytes(store, receipt),
            _SCHEMA: _schema(outputs),
        }
    return _values(_origin(receipt) | shown)


def contract(contract: Contract) -> dict[str, Any]:
    return _values(
        {**contract.details, "fingerprint": contract.fingerprint, "identity": contract.identity}
    )


def manifest(receipt: Receipt) -> dict[str, Any]:
    schema = {_SCHEMA: _arrow_schema(tables.MANIFEST)}
    return _values(_totals(receipt.summary) | schema | _origin(receipt))


def release(store: Store, provenance: Provenance, trial: Provenance | None) -> dict[str, Any]:
    return _values(
        {
            "release": provenance.release,
            "store": store.location,
            "report": dg.MetadataValue.url(release_url(store, provenance.release)),
            "shards": len({parse_partition_key(key)[0] for key in provenance.partition_receipts}),
            **_totals(provenance.summary),
            "made_by_run": provenance.run_info.run_id,
            "settings": provenance.settings,
            "trial_beside_it": trial and trial.release,
        }
    )


def card(store: Store, release: str) -> dict[str, Any]:
    facts = gather_facts(store, release)
    licences = [[one.name, one.credit.license or "unknown"] for one in facts.datasets]
    return {
        "card": dg.MetadataValue.url(release_url(store, release, "README.md")),
        "croissant": dg.MetadataValue.url(release_url(store, release, "croissant.json")),
        "licences": table(["dataset", "licence"], licences),
        "warnings": table(["warning"], [[one] for one in facts.warnings]),
    }


def exclusions(found: Exclusions) -> dict[str, Any]:
    """No reason is shown, since it may name a person."""
    kinds = Counter(one.kind for one in found.active.values())
    purged = sum(one.purged for one in found.active.values())
    return {
        "pictures": kinds["image"],
        "clips": kinds["video"],
        "samples": kinds["sample"],
        "purged": purged,
    }


def _feature_bytes(store: Store, receipt: Receipt) -> dict[str, int]:
    with suppress(Damaged):  # The check `audit` tells of that.
        if receipt.entries:
            return {"bytes": int(read_references(store, receipt.entries).lengths().sum())}
    return {}


def _rejects(store: Store, key: str, receipt: Receipt) -> dict[str, Any]:
    if not receipt.summary["rejected"]:
        return {}
    (file,) = (file for name, file in receipt.outputs.items() if name.endswith("_rejects"))
    rows = [
        [one["row"], one["sample_id"], one["reason"], _QUOTED.sub("…", one["detail"])]
        for one in tables.read_table(store, file)[:_REJECTS_LISTED].to_pylist()
    ]
    return {
        "rejects": table(["row", "sample_id", "reason", "detail"], rows),
        "all_rejects": dg.MetadataValue.url(shard_url(store, key, "rejects", receipt.spec.key)),
    }


def table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> dg.TableMetadataValue:
    """Cells are shown as they are, never as Markdown."""
    records = [dg.TableRecord(dict(zip(columns, row, strict=True))) for row in rows]
    schema = None if records else dg.TableSchema([dg.TableColumn(name) for name in columns])
    return dg.MetadataValue.table(records, schema)


def _totals(summary: Mapping[str, Any]) -> dict[str, Any]:
    shown = dict(summary)
    configs = shown.pop("configs")
    columns, left_out = ["rows", "rejected", "left_out", *SPLITS], shown.pop("left_out", {})
    return {
        "dagster/row_count": shown["rows"],
        **shown,
        "left_out": sum(left_out.values()),
        "left_out_by_reason": _reasons(left_out),
        **{split: sum(counts[split] for counts in configs.values()) for split in SPLITS},
        "by_config": table(
            ["config", *columns],
            [
                [config, *(counts.get(name, 0) for name in columns)]
                for config, counts in configs.items()
            ],
        ),
        "rejects_by_reason": _reasons(all_reasons(configs)),
    }


def _origin(receipt: Receipt) -> dict[str, Any]:
    return {
        "seconds": receipt.run_info.seconds,
        "bytes": sum(file.size for file in receipt.outputs.values()) or None,
        "receipt": receipt.spec.key,
        "made_by_run": receipt.run_info.run_id,
    }


def _reasons(counts: Mapping[str, int]) -> dg.TableMetadataValue | None:
    return table(["reason", "rows"], Counter(counts).most_common()) if counts else None


def _rate(count: int, seconds: float) -> float | None:
    return round(count / seconds, 1) if count and seconds else None


def _schema(types: Mapping[str, str]) -> dg.TableSchema:
    return dg.TableSchema([dg.TableColumn(name, kind) for name, kind in types.items()])


def _arrow_schema(schema: pa.Schema) -> dg.TableSchema:
    return _schema({field.name: str(field.type) for field in schema})


def _values(shown: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: dg.MetadataValue.json(value) if isinstance(value, dict | list) else value
        for name, value in shown.items()
        if value is not None
    }
