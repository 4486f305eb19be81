"""What must hold of a manifest and a release. A failed check names what offends."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import ModelError
from mm_assets.lineage.leaks import find_leaks
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.planning.plan import STAGES, make_plan
from mm_assets.pipeline.steps.cache_release import reject_rates
from mm_assets.pipeline.steps.split_manifest import UNIT_COLUMNS
from mm_assets.sources.identity import config_of, sample_id
from mm_assets.store import releases
from mm_assets.store.formats.tables import read_table
from mm_assets.store.ledger import read_placements
from mm_assets.store.receipts import Receipt
from mm_assets.store.store import Store
from mm_assets.wording import some

REJECT_RATE_WARNING = 0.05


@dataclass(frozen=True)
class Offender:
    id: str
    """A sample id, a shard or the name of a contract."""
    why: str


@dataclass(frozen=True)
class Verdict:
    summary: str
    offenders: Sequence[Offender] = ()
    warning: bool = False
    """Whether offenders are only worth a look, rather than proof that the cache is wrong."""


class Published:
    """A release, with what several checks read of it."""

    def __init__(self, store: Store, release_id: str) -> None:
        self.store = store
        self.release = releases.read_release(store, release_id)
        self.provenance = releases.read_provenance(store, release_id)

    @cached_property
    def manifest(self) -> pa.Table:
        return read_table(self.store, self.release.manifest, ["sample_id", "split", "shard", "row"])

    @cached_property
    def splits(self) -> dict[str, str]:
        ids, splits = (self.manifest[name].to_pylist() for name in ("sample_id", "split"))
        return dict(zip(ids, splits, strict=True))


def reject_rate(store: Store, manifest: Receipt, limit: float | None) -> Verdict:
    """No config rejects over 5% of its rows. Over `max_reject_fraction` there is no release."""
    rates = reject_rates(manifest.summary["configs"])
    threshold = REJECT_RATE_WARNING if limit is None else min(limit, REJECT_RATE_WARNING)
    over = {config: rate for config, rate in rates.items() if rate > threshold}
    if not over:
        return Verdict(f"The highest reject rate of a config is {max(rates.values()):.1%}.")
    rejects = read_table(store, manifest.outputs["rejects"], ["sample_id", "shard", "reason"])
    offenders = [
        Offender(reject["sample_id"], f"{reject['reason']} in {reject['shard']}")
        for reject in rejects.to_pylist()
        if config_of(reject["shard"]) in over
    ]
    worst = [f"{config} ({rate:.1%})" for config, rate in Counter(over).most_common()]
    return Verdict(
        f"Over {threshold:.1%} of the rows are rejected in {some(worst)}. "
        '"mm-assets report" shows why.',
        offenders,
        warning=limit is None or max(over.values()) <= limit,
    )


def row_accounting(published: Published) -> Verdict:
    """Every source row is in the manifest or among the rejects, exactly once."""
    columns = ["shard", "row"]
    rejects = read_table(published.store, published.release.rejects, columns)
    listed = pa.concat_tables([published.manifest.select(columns), rejects])
    grouped = listed.group_by("shard").aggregate([("row", "list")])
    numbers = dict(zip(grouped["shard"].to_pylist(), grouped["row_list"], strict=True))
    offenders = []
    for part in published.release.partitions:
        rows = numbers.pop(part.shard).values.to_numpy() if part.shard in numbers else []
        times = np.bincount(np.asarray(rows, np.int64), minlength=part.rows)
        for row in np.flatnonzero(times != (np.arange(len(times)) < part.rows)).tolist():
            why = f"row {row} of the {part.rows} in {part.shard} is listed {times[row]} times"
            offenders.append(Offender(sample_id(part.config, part.shard, row), why))
    offenders += [Offender(shard, "has rows but no partition") for shard in numbers]
    if offenders:
        return Verdict(f"{len(offenders):,} rows are lost, repeated or unknown.", offenders)
    return Verdict(
        f"{len(published.manifest):,} accepted and {len(rejects):,} rejected rows add up."
    )


def split_integrity(published: Published) -> Verdict:
    """No group straddles splits, and each is where the ledger placed it."""
    store, provenance = published.store, published.provenance
    placed: dict[str, str] = {}
    for file in {file.sha256: file for file in provenance.ledger}.values():
        placed = read_placements(store.read_checked(file)) | placed
    columns = ["sample_id", UNIT_COLUMNS[provenance.settings["split_unit"]]]
    members: dict[str, list[str]] = defaultdict(list)
    for part in published.release.partitions:
        ids, units = read_table(store, part.files["samples"], columns).to_pydict().values()
        for sample, unit in zip(ids, units, strict=True):
            members[unit].append(sample)
    splits, offenders = published.splits, []
    for unit, samples in members.items():
        found = {splits.get(sample, "no split") for sample in samples}
        if len(found) > 1:
            why = f"its group is in {' and '.join(sorted(found))}"
        elif unit in placed and placed[unit] not in found:
            why = f"is in {found.pop()}, but the ledger placed its group in {placed[unit]}"
        elif unit not in placed and not published.release.partial:
            why = "its group is not in the ledger"
        else:
            continue
        offenders += [Offender(sample, why) for sample in samples]
    if offenders:
        return Verdict(f"{len(offenders):,} rows are not in their group's one split.", offenders)
    return Verdict(f"Each of {len(members):,} groups is in one split.")


def held_out_leaks(published: Published) -> Verdict:
    """No question picture of a held-out row is also one in `train`, by decoded pixels."""
    files = [part.files["rows"] for part in published.release.partitions]
    leaks = find_leaks(published.store, files, published.splits)
    held_out = pc.sum(pc.not_equal(published.manifest["split"], "train")).as_py() or 0
    if not leaks:
        return Verdict(f"None of {held_out:,} held-out rows has a question picture in train.")
    if published.provenance.settings["split_unit"] == "images":
        way_out = "split_unit keeps together only rows of one config whose picture files all match."
    else:
        way_out = 'split_unit = "images" keeps rows with the same question pictures together.'
    return Verdict(
        f"{len(leaks):,} of {held_out:,} held-out rows have a question picture that is also in "
        f"train. {way_out}",
        [
            Offender(leak.sample_id, f"{leak.image}, in {leak.split}, is in {leak.train_sample_id}")
            for leak in leaks
        ],
        warning=True,
    )


def contract_agreement(published: Published) -> Verdict:
    """Every shard was made under the release's contracts, and they are of one model family."""
    contracts = published.provenance.contracts
    offenders = []
    tokens_for, codes_for = (
        contracts[kind].identity["family"] for kind in ("tokenizer", "encoder")
    )
    if tokens_for != codes_for:
        offenders.append(Offender("encoder", f"is {codes_for}, but the tokenizer is {tokens_for}"))
    for shard, keys in published.provenance.shard_receipts.items():
        for stage, key in keys.items():
            if kind := STAGES[stage].contract:
                used = published.store.receipt(stage, key).work.inputs[kind]
                if kind not in contracts or used != contracts[kind].fingerprint:
                    offenders.append(Offender(shard, f"{stage} has the {kind} {used[:16]}"))
    if offenders:
        names = list(dict.fromkeys(offender.id for offender in offenders))
        return Verdict(f"The release's contracts do not hold for {some(names)}.", offenders)
    return Verdict(f"Every shard was made under the same {' and '.join(contracts)}.")


def release_freshness(published: Published, inputs: Inputs) -> Verdict:
    """A build would publish this release again: no shard, model or setting has changed."""
    if not all(map(inputs.known_contract, inputs.contract_kinds)):
        raise ModelError("The model's weights are not on this machine. A build fetches them.")
    plan, release_id = make_plan(inputs), published.release.id
    if plan.release and plan.release.release == release_id:
        return Verdict(f"Release {release_id} is up to date.")
    released = published.provenance.shard_receipts
    offenders = []
    for shard in plan.shards:
        path, keys = (
            shard.chain.shard.path,
            {s: r.work.key for s, r in shard.chain.receipts.items()},
        )
        if path not in released:
            offenders.append(Offender(path, shard.problem or "is new"))
        elif (
            changed := [s for s in STAGES if keys.get(s) != released[path].get(s)] or shard.missing
        ):
            offenders.append(Offender(path, shard.problem or f"is stale from {changed[0]} on"))
    listed = {chain.shard.path for chain in plan.chains}
    offenders += [Offender(path, "is orphaned") for path in released if path not in listed]
    return Verdict(
        f'Release {release_id} is stale. "mm-assets plan" says why.',
        offenders or [Offender(release_id, "has other split settings, locations or files")],
        warning=True,
    )
