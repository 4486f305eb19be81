"""One row for each sample of every partition, with its split."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.io.digests import digest_bytes, digest_json
from mm_assets.pipeline import splits
from mm_assets.pipeline.authorship import maker
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.rejects import count_by_config, merged_rejects, require_samples
from mm_assets.pipeline.splits import SPLIT_SETTINGS, UNIT_COLUMNS
from mm_assets.sources.identity import split_score
from mm_assets.store.contents import Contents
from mm_assets.store.formats.tables import (
    MANIFEST,
    PLACEMENTS,
    SPLITS,
    TableWriter,
    keep_table,
    read_table,
)
from mm_assets.store.ledger import Ledger
from mm_assets.store.receipts import Receipt, Work
from mm_assets.store.records import Damaged
from mm_assets.store.releases import DATASET, Provenance, read_release, readable_provenances
from mm_assets.store.store import Store

NAME = "split_manifest"
VERSION = 2
MANIFEST_INPUTS = ("samples", "row_rejects", "token_rejects")


@dataclass(frozen=True)
class Placed:
    ledger: Ledger
    splits: pa.Array
    """Of each sample."""
    entries: pa.Table
    """What a release adds to the ledger."""
    followers: int
    """Samples that are held out because another row of their group is under such a name."""


@dataclass(frozen=True)
class Manifest:
    receipt: Receipt
    placed: Placed


def build_manifest(inputs: Inputs, chains: Sequence[Chain], run_id: str) -> Manifest:
    """Reads the ledger and leaves it as it is: only a release makes a placement stick."""
    started, store = time.monotonic(), inputs.store
    require_samples(store, chains)
    placed = place_samples(inputs, chains)
    digests = [[c.key, *(c.file(name).sha256 for name in MANIFEST_INPUTS)] for c in chains]
    codes = pc.index_in(placed.splits, pa.array(SPLITS)).to_numpy().tobytes()
    work = Work(
        stage=NAME,
        version=VERSION,
        settings=inputs.settings.pick(*SPLIT_SETTINGS, "source_splits"),
        inputs={"shards": digest_json(digests), "placements": digest_bytes(codes)},
    )
    if receipt := store.done(work):
        return Manifest(receipt, placed)
    configs, image_keys = count_by_config(chains), []
    sizes = (chain.receipts["tokenized_rows"].summary["accepted"] for chain in chains)
    with TableWriter(store, NAME, MANIFEST) as manifest:
        for number, (chain, start) in enumerate(
            zip(chains, accumulate(sizes, initial=0), strict=False)
        ):
            samples = read_table(store, chain.file("samples"))
            own = placed.splits.slice(start, samples.num_rows)
            manifest.add_table(_manifest_rows(number, chain, samples, own))
            counts, found = configs[chain.shard.config], Counter(own.to_pylist())
            counts.update((split, counts.get(split, 0) + found[split]) for split in SPLITS)
            image_keys += pc.list_flatten(samples["image_keys"]).chunks
        rejects = keep_table(store, NAME, merged_rejects(store, chains))
        outputs = {"manifest": manifest.keep(), "rejects": rejects}
    uses = pa.chunked_array(image_keys, pa.string())
    summary = {
        "rows": len(placed.splits),
        "rejected": sum(counts["rejected"] for counts in configs.values()),
        "image_uses": len(uses),
        "distinct_images": pc.count_distinct(uses).as_py(),
        "rows_following_names": placed.followers,
        "configs": configs,
    }
    made = maker(run_id, time.monotonic() - started)
    return Manifest(
        store.commit(Receipt(work=work, outputs=outputs, summary=summary, maker=made)), placed
    )


def place_samples(inputs: Inputs, chains: Sequence[Chain]) -> Placed:
    """In keeping with the ledger, to which nothing is added."""
    store, settings = inputs.store, inputs.settings
    earlier = readable_provenances(store)
    ledger = Ledger(store, settings.pick(*SPLIT_SETTINGS), [f for p in earlier for f in p.ledger])
    inherited = _inherited(store, ledger, earlier, UNIT_COLUMNS[settings.split_unit][1])
    configs = sorted({chain.shard.config for chain in chains})
    units = pa.concat_tables(
        splits.as_units(
            read_table(store, chain.file("samples"), UNIT_COLUMNS[settings.split_unit]),
            configs.index(chain.shard.config),
            splits.follows_names(chain.facts, settings),
            splits.source_split(chain.facts, settings),
        )
        for chain in chains
    )
    found, entries = splits.place(units, pa.concat_tables([ledger.placements, inherited]), settings)
    following = pc.not_equal(splits.by_name(units), units["named"].fill_null(""))
    if inherited.num_rows:
        entries = splits.one_split_each([entries, inherited])
    return Placed(ledger, found, entries, pc.sum(following).as_py() or 0)


def placements_of(contents: Contents, column: str) -> pa.Table:
    """Each sample's value in `column`, and its split."""
    units = pa.concat_tables(contents.samples(one, [column]) for one in contents.release.partitions)
    return pa.table([units[0], contents.manifest(["split"])[0]], schema=PLACEMENTS)


def _inherited(
    store: Store, ledger: Ledger, earlier: Sequence[Provenance], column: str
) -> pa.Table:
    """Format 1 placed groups but not prompts, so the first upgrade reads those off releases."""
    found = []
    for provenance in earlier:
        if any(file.name.startswith(ledger.folder) for file in provenance.ledger):
            with suppress(Damaged):
                release = read_release(store, provenance.release)
                if not release.partial and release.format > 1:
                    return PLACEMENTS.empty_table()
                if not release.partial:
                    found.append(placements_of(Contents(store, release.id), column))
    return splits.one_split_each([PLACEMENTS.empty_table(), *found])


def _manifest_rows(number: int, chain: Chain, samples: pa.Table, own: pa.Array) -> pa.Table:
    count = samples.num_rows
    added: dict[str, Any] = {
        "split": own,
        "split_score": [split_score(group) for group in samples["group_id"].to_pylist()],
        "config": [chain.shard.config] * count,
        "dataset": [DATASET] * count,
        "shard": [chain.shard.path] * count,
        "cache_shard": [number] * count,
        "cache_index": range(count),
        "images": pc.list_value_length(samples["image_keys"]).to_pylist(),
    }
    columns = {name: added[name] if name in added else samples[name] for name in MANIFEST.names}
    return pa.Table.from_pydict(columns, MANIFEST)
