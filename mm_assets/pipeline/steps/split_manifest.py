"""One row for each sample of every shard, with its split."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.io.digests import digest_json
from mm_assets.pipeline.authorship import maker
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.splits import SPLIT_SETTINGS, place
from mm_assets.sources.identity import split_score
from mm_assets.store.formats.tables import MANIFEST, REJECTS, SPLITS, keep_table, read_table
from mm_assets.store.ledger import Ledger
from mm_assets.store.receipts import Receipt, Work
from mm_assets.store.releases import readable_provenances
from mm_assets.store.store import Store

NAME = "split_manifest"
VERSION = 1
MANIFEST_INPUTS = ("samples", "row_rejects", "token_rejects")
UNIT_COLUMNS = {"group": "group_id", "images": "images_group_id"}


@dataclass(frozen=True)
class Manifest:
    receipt: Receipt
    ledger: Ledger
    placements: Mapping[str, str]


def build_manifest(inputs: Inputs, chains: Sequence[Chain], run_id: str) -> Manifest:
    """Reads the ledger and leaves it as it is: only a release makes a placement stick."""
    started, store, settings = time.monotonic(), inputs.store, inputs.settings
    samples = [read_table(store, chain.file("samples")) for chain in chains]
    units = [table[UNIT_COLUMNS[settings.split_unit]].to_pylist() for table in samples]
    ledger, placements = place_units(inputs, chains, units)

    digests = [[c.shard.path, *(c.file(name).sha256 for name in MANIFEST_INPUTS)] for c in chains]
    work = Work(
        stage=NAME,
        version=VERSION,
        settings=settings.pick(*SPLIT_SETTINGS),
        inputs={"shards": digest_json(digests), "placements": digest_json(placements)},
    )
    receipt = store.done(work)
    if receipt is None:
        splits = [[placements[unit] for unit in shard_units] for shard_units in units]
        parts = list(map(_manifest_rows, range(len(chains)), chains, samples, splits))
        outputs = {
            "manifest": keep_table(store, NAME, pa.concat_tables(parts)),
            "rejects": keep_table(store, NAME, merged_rejects(store, chains)),
        }
        summary = _summarise(chains, samples, splits)
        made = maker(run_id, time.monotonic() - started)
        receipt = store.commit(Receipt(work=work, outputs=outputs, summary=summary, maker=made))
    return Manifest(receipt, ledger, placements)


def place_units(
    inputs: Inputs, chains: Sequence[Chain], units: Sequence[Sequence[str]]
) -> tuple[Ledger, dict[str, str]]:
    """The split of each chain's units, in keeping with the ledger, to which nothing is added."""
    named = [file for earlier in readable_provenances(inputs.store) for file in earlier.ledger]
    ledger = Ledger(inputs.store, inputs.settings.pick(*SPLIT_SETTINGS), named)
    by_config: dict[str, set[str]] = defaultdict(set)
    for chain, shard_units in zip(chains, units, strict=True):
        by_config[chain.shard.config].update(shard_units)
    placements: dict[str, str] = {}
    for config_units in by_config.values():
        placements |= place(config_units, ledger.placements, inputs.settings)
    return ledger, placements


def merged_rejects(store: Store, chains: Sequence[Chain]) -> pa.Table:
    tables = [
        read_table(store, chain.file(name)).cast(REJECTS)
        for chain in chains
        for name in ("row_rejects", "token_rejects")
    ]
    return pa.concat_tables(tables).sort_by([("shard", "ascending"), ("row", "ascending")])


def count_by_config(chains: Sequence[Chain]) -> dict[str, dict[str, Any]]:
    """Accepted and rejected rows, and the reasons, of shards that are tokenized."""
    configs: dict[str, dict[str, Any]] = {}
    for chain in chains:
        counts = configs.setdefault(chain.shard.config, {"rows": 0, "rejected": 0, "reasons": {}})
        counts["rows"] += chain.receipts["tokenized_rows"].summary["accepted"]
        for stage in ("validated_rows", "tokenized_rows"):
            summary = chain.receipts[stage].summary
            counts["rejected"] += summary["rejected"]
            counts["reasons"] = dict(Counter(counts["reasons"]) + Counter(summary["reasons"]))
    return configs


def _manifest_rows(number: int, chain: Chain, samples: pa.Table, splits: list[str]) -> pa.Table:
    count = samples.num_rows
    added = {
        "split": splits,
        "split_score": [split_score(group) for group in samples["group_id"].to_pylist()],
        "config": [chain.shard.config] * count,
        "shard": [chain.shard.path] * count,
        "cache_shard": [number] * count,
        "cache_index": range(count),
        "images": pc.list_value_length(samples["image_keys"]).to_pylist(),
    }
    columns = {name: added[name] if name in added else samples[name] for name in MANIFEST.names}
    return pa.Table.from_pydict(columns, MANIFEST)


def _summarise(
    chains: Sequence[Chain], samples: Sequence[pa.Table], splits: Sequence[list[str]]
) -> dict[str, Any]:
    configs = count_by_config(chains)
    for chain, shard_splits in zip(chains, splits, strict=True):
        counts = configs[chain.shard.config]
        for split in SPLITS:
            counts[split] = counts.get(split, 0) + shard_splits.count(split)
    image_keys = pc.list_flatten(pa.concat_tables(samples)["image_keys"])
    return {
        "rows": sum(counts["rows"] for counts in configs.values()),
        "rejected": sum(counts["rejected"] for counts in configs.values()),
        "image_uses": len(image_keys),
        "distinct_images": pc.count_distinct(image_keys).as_py(),
        "configs": configs,
    }
