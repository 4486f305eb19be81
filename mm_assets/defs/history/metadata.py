"""What the UI shows of each asset. It plots every number over partitions or over time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg
import pyarrow as pa

from mm_assets.pipeline.rejects import all_reasons, reject_rate
from mm_assets.sources.identity import parse_partition_key
from mm_assets.store.contract import Contract
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.formats import tables
from mm_assets.store.formats.tables import SPLITS
from mm_assets.store.receipts import Receipt
from mm_assets.store.releases import Provenance, preview_folder
from mm_assets.store.store import Store

_SCHEMA = "dagster/column_schema"
_SHARD_ROWS = "dagster/partition_row_count"
_TABLES = {"validated_rows": tables.ROWS, "tokenized_rows": tables.SAMPLES}


def shard(store: Store, receipt: Receipt) -> dict[str, Any]:
    stage, shown = receipt.work.stage, dict(receipt.summary)
    if stage == "source_shards":
        shown |= {_SCHEMA: _schema(shown.pop("columns")), _SHARD_ROWS: shown["rows"]}
    elif stage == "graph_overlay":
        shown = shown or {"overlay": "not needed"}
    elif stage == "eval_overlap":
        del shown["first_unread"]
    elif stage in _TABLES:
        # Their names may quote a row.
        shown.pop("warnings", None)
        reasons, rows = shown.pop("reasons"), shown["accepted"] + shown["rejected"]
        shown |= {
            _SHARD_ROWS: shown["accepted"],
            "reject_rate": reject_rate(shown["accepted"], shown["rejected"]),
            "rejects_by_reason": _reasons(reasons),
            "rows_per_second": _rate(rows, receipt.maker.seconds),
            "preview": link(store, f"{preview_folder(receipt.work.key)}/index.html"),
            _SCHEMA: _arrow_schema(_TABLES[stage]),
        }
    else:
        unit = "images" if stage == "encoded_cache" else "samples"
        outputs = {name: f"{kind} {shape}" for name, (kind, *shape) in shown.pop("schema").items()}
        shown |= {
            f"{unit}_per_second": _rate(shown["computed"], shown["model_seconds"]),
            "device": receipt.maker.device,
            _SCHEMA: _schema(outputs),
        }
    return _values(shown | _origin(receipt))


def contract(contract: Contract) -> dict[str, Any]:
    return _values(
        {**contract.details, "fingerprint": contract.fingerprint, "identity": contract.identity}
    )


def manifest(receipt: Receipt) -> dict[str, Any]:
    schema = {_SCHEMA: _arrow_schema(tables.MANIFEST)}
    return _values(_totals(receipt.summary) | schema | _origin(receipt))


def release(store: Store, provenance: Provenance) -> dict[str, Any]:
    return _values(
        {
            "release": provenance.release,
            "store": store.location,
            "shards": len({parse_partition_key(key)[0] for key in provenance.shard_receipts}),
            **_totals(provenance.summary),
            "made_by_run": provenance.maker.run_id,
            "settings": provenance.settings,
        }
    )


def exclusions(found: Exclusions) -> dict[str, Any]:
    """No reason is shown, since it may name a person."""
    kinds = Counter(one.kind for one in found.active.values())
    purged = sum(one.purged for one in found.active.values())
    return {"pictures": kinds["image"], "samples": kinds["sample"], "purged": purged}


def link(store: Store, name: str) -> dg.UrlMetadataValue | None:
    path = store.files.local_folder / name
    return dg.MetadataValue.url(path.as_uri()) if path.exists() else None


def table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> dg.TableMetadataValue:
    """Cells are shown as they are, never as Markdown."""
    records = [dg.TableRecord(dict(zip(columns, row, strict=True))) for row in rows]
    schema = None if records else dg.TableSchema([dg.TableColumn(name) for name in columns])
    return dg.MetadataValue.table(records, schema)


def _totals(summary: Mapping[str, Any]) -> dict[str, Any]:
    shown = dict(summary)
    configs = shown.pop("configs")
    columns, left_out = ["rows", "rejected", *SPLITS], shown.pop("left_out", {})
    return {
        "dagster/row_count": shown["rows"],
        **shown,
        "left_out": sum(left_out.values()),
        "left_out_by_reason": _reasons(left_out),
        **{split: sum(counts[split] for counts in configs.values()) for split in SPLITS},
        "by_config": table(
            ["config", *columns],
            [[config, *(counts[name] for name in columns)] for config, counts in configs.items()],
        ),
        "rejects_by_reason": _reasons(all_reasons(configs)),
    }


def _origin(receipt: Receipt) -> dict[str, Any]:
    return {
        "seconds": receipt.maker.seconds,
        "bytes": sum(file.size for file in receipt.outputs.values()) or None,
        "receipt": receipt.work.key,
        "made_by_run": receipt.maker.run_id,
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
