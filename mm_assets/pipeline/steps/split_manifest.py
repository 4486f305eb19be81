"""One row for each sample that is not left out, with its split."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import SourceError
from mm_assets.io.digests import digest_bytes, digest_json
from mm_assets.pipeline.authorship import maker
from mm_assets.pipeline.choosing.selection import Selection, select, spans
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.rejects import count_by_config, merged_rejects, require_samples
from mm_assets.pipeline.splits import SPLIT_SETTINGS
from mm_assets.sources.identity import split_score
from mm_assets.store.formats.tables import (
    MANIFEST,
    SPLITS,
    TableWriter,
    keep_table,
    read_table,
    table_bytes,
    tally,
)
from mm_assets.store.receipts import Receipt, Work

NAME = "split_manifest"
VERSION = 3
MANIFEST_INPUTS = ("samples", "row_rejects", "token_rejects")


@dataclass(frozen=True)
class Manifest:
    receipt: Receipt
    selection: Selection


def build_manifest(inputs: Inputs, chains: Sequence[Chain], run_id: str) -> Manifest:
    """Reads the ledger and leaves it as it is: only a release makes a placement stick."""
    started, store = time.monotonic(), inputs.store
    require_samples(store, chains)
    selection = select(inputs, chains)
    splits, kept, left_out = selection.placed.splits, selection.kept, selection.left_out
    reasons = tally(left_out["reason"])
    if not kept.any():
        raise SourceError(
            f"Every sample is left out ({', '.join(f'{n:,} {r}' for r, n in reasons.items())}), so "
            "no release was published. Check where, eval_sets and the exclusions."
        )
    digests = [[c.key, *(c.file(name).sha256 for name in MANIFEST_INPUTS)] for c in chains]
    codes = pc.index_in(splits.filter(kept), pa.array(SPLITS)).to_numpy().tobytes()
    work = Work(
        stage=NAME,
        version=VERSION,
        settings=inputs.settings.pick(*SPLIT_SETTINGS, "source_splits"),
        inputs={"shards": digest_json(digests), "placements": digest_bytes(codes)},
    ).reading(left_out=digest_bytes(table_bytes(left_out)) if reasons else None)
    if receipt := store.done(work):
        return Manifest(receipt, selection)
    configs, image_keys = count_by_config(chains), []
    datasets: dict[str, Counter[str]] = defaultdict(Counter)
    with TableWriter(store, NAME, MANIFEST) as manifest:
        for number, (chain, span) in enumerate(zip(chains, spans(chains), strict=True)):
            samples, indexes = read_table(store, chain.file("samples")), np.flatnonzero(kept[span])
            out = chain.facts.rows - len(indexes)
            out -= (rejected := count_by_config([chain])[chain.shard.config]["rejected"])
            own, counts = splits[span].take(indexes), configs[chain.shard.config]
            counts["rows"] -= samples.num_rows - len(indexes)
            samples = samples.take(indexes)
            manifest.add_table(_manifest_rows(number, chain, samples, own, indexes))
            found = dict.fromkeys(SPLITS, 0) | tally(own) | ({"left_out": out} if out else {})
            counts.update((name, counts.get(name, 0) + count) for name, count in found.items())
            datasets[chain.shard.dataset].update(found, rows=len(indexes), rejected=rejected)
            image_keys += pc.list_flatten(samples["image_keys"]).chunks
        rejects = keep_table(store, NAME, merged_rejects(store, chains))
        outputs = {"manifest": manifest.keep(), "rejects": rejects}
    if reasons:
        outputs["left_out"] = keep_table(store, NAME, left_out)
    uses = pa.chunked_array(image_keys, pa.string())
    summary = {
        "rows": int(kept.sum()),
        "rejected": sum(counts["rejected"] for counts in configs.values()),
        "left_out": reasons,
        "duplicates": selection.duplicates,
        "image_uses": len(uses),
        "distinct_images": pc.count_distinct(uses).as_py(),
        "rows_following_names": selection.placed.followers,
        "configs": configs,
        "datasets": {name: dict(counts) for name, counts in datasets.items()},
    }
    made = maker(run_id, time.monotonic() - started)
    receipt = store.commit(Receipt(work=work, outputs=outputs, summary=summary, maker=made))
    return Manifest(receipt, selection)


def _manifest_rows(
    number: int, chain: Chain, samples: pa.Table, own: pa.Array, indexes: np.ndarray
) -> pa.Table:
    count = samples.num_rows
    added: dict[str, Any] = {
        "split": own,
        "split_score": [split_score(group) for group in samples["group_id"].to_pylist()],
        "config": [chain.shard.config] * count,
        "dataset": [chain.shard.dataset] * count,
        "shard": [chain.shard.path] * count,
        "cache_shard": [number] * count,
        "cache_index": indexes,
        "images": pc.list_value_length(samples["image_keys"]).to_pylist(),
    }
    columns = {name: added[name] if name in added else samples[name] for name in MANIFEST.names}
    return pa.Table.from_pydict(columns, MANIFEST)
