"""What must hold of a manifest and a release. A failed check names what offends."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow.compute as pc

from mm_assets.errors import ModelError, StoreError
from mm_assets.lineage.audit.accounting import check_accounting
from mm_assets.lineage.audit.evidence import Evidence, referred_files
from mm_assets.lineage.audit.faults import Faults
from mm_assets.lineage.audit.links import check_links
from mm_assets.lineage.audit.placements import check_placements
from mm_assets.lineage.leaks import find_leaks
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.planning.plan import make_plan
from mm_assets.pipeline.recorded import RecordedInputs, recorded_partitions
from mm_assets.pipeline.rejects import all_reasons, reject_rates
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.sources.identity import config_of, dataset_of
from mm_assets.store.contents import Contents
from mm_assets.store.formats.tables import read_table
from mm_assets.store.receipts import Receipt
from mm_assets.store.releases import release_name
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


class Published(Contents):
    """A release that is being checked."""

    gated = False
    """Whether it has just passed `require_sound`, which need not then be done again."""

    def audited(self, check: Callable[[Evidence, Faults], None], passed: str) -> Verdict:
        """By one part of the audit, without its hashing of every file."""
        faults = Faults()
        if not self.gated:
            with faults.catching(release_name(self.release.id)):
                check(Evidence(self.store, self.release, self.provenance), faults)
        if not (found := faults.sorted()):
            return Verdict(passed)
        offenders = [Offender(*offender) for offender in faults.offenders.items()]
        return Verdict(f"{found[0].name} {found[0].fault}.", offenders)


def reject_rate(store: Store, manifest: Receipt, limit: float | None) -> Verdict:
    """No config rejects over 5% of its rows. Over half, or `max_reject_fraction`, is no release."""
    rates = reject_rates(manifest.summary["configs"])
    threshold = REJECT_RATE_WARNING if limit is None else min(limit, REJECT_RATE_WARNING)
    over = {config: rate for config, rate in rates.items() if rate > threshold}
    if not over:
        return Verdict(f"The highest reject rate of a config is {max(rates.values()):.1%}.")
    rejects = read_table(store, manifest.outputs["rejects"], ["sample_id", "shard", "reason"])
    datasets = manifest.summary.get("datasets", ())
    offenders = [
        Offender(reject["sample_id"], f"{reject['reason']} in {reject['shard']}")
        for reject in rejects.to_pylist()
        if config_of(reject["shard"], dataset_of(reject["shard"], datasets)) in over
    ]
    worst = [f"{config} ({rate:.1%})" for config, rate in Counter(over).most_common()]
    reasons = all_reasons({config: manifest.summary["configs"][config] for config in over})
    return Verdict(
        f"Over {threshold:.1%} of the rows are rejected in {some(worst)}: "
        f"{some([f'{count:,} {reason}' for reason, count in reasons.most_common()])}.",
        offenders,
        warning=limit is None or max(over.values()) <= limit,
    )


def row_accounting(published: Published) -> Verdict:
    """Every source row is in the manifest, rejected or left out, exactly once."""
    counts = published.provenance.summary
    passed = f"{counts['rows']:,} accepted and {counts['rejected']:,} rejected rows add up."
    if left_out := sum(counts.get("left_out", {}).values()):
        passed = f"{passed[:-1]}, with {left_out:,} left out."
    return published.audited(check_accounting, passed)


def split_integrity(published: Published) -> Verdict:
    """No group straddles splits, and each is where the ledger placed it."""
    return published.audited(check_placements, "Each group is in its one split.")


def held_out_leaks(published: Published) -> Verdict:
    """No held-out row's question, or picture or clip in it, has a near-copy in `train`."""
    tables = (table for _, table in published.listed(["sample_id", "row"]))
    partitions = list(zip(recorded_partitions(published), tables, strict=True))
    search = find_leaks(RecordedInputs(published), partitions)
    held_out = pc.sum(pc.not_equal(published.manifest(["split"])[0], "train")).as_py() or 0
    exact = " The source is out of reach, so only exact copies count." * search.unconfirmed
    if not (leaks := search.found):
        return Verdict(f"None of {held_out:,} held-out rows has a copy in train.{exact}")
    if published.provenance.settings["split_unit"] == "images":
        way_out = (
            "Name the source's held-out files in eval_sets, to leave their copies out of train."
        )
    else:
        way_out = 'split_unit = "images" keeps rows with the same question pictures together.'
    return Verdict(
        f"{len(leaks):,} of {held_out:,} held-out rows have a question, picture or clip in train. "
        f"{way_out}{exact}",
        [
            Offender(
                leak.sample_id,
                f"{leak.image or 'its question'}, in {leak.split}, is in {leak.train_sample_id}",
            )
            for leak in leaks
        ],
        warning=True,
    )


def contract_agreement(published: Published) -> Verdict:
    """Receipts form a chain from each shard to the release, under the release's contracts."""
    kinds = " and ".join(published.release.contracts)
    return published.audited(check_links, f"Every shard was made under the same {kinds}.")


def require_sound(store: Store, release_id: str) -> None:
    """The checks whose failure is an error."""
    published = Published(store, release_id)
    for check in (row_accounting, split_integrity, contract_agreement):
        if (verdict := check(published)).offenders:
            raise StoreError(
                f"No release was published, since it failed the check {check.__name__}: "
                f"{verdict.summary} That is a fault of mm-assets; please report it."
            )


def audit(published: Published) -> Verdict:
    """The last audit's verdict. A build checks only that no file is known to be damaged."""
    store, files, faults = published.store, set(published.release.files()), Faults()
    files |= referred_files(store, files, faults)[0]
    damaged = [*faults.offenders, *sorted(one.name for one in files if not store.files.holds(one))]
    if damaged:
        offenders = [Offender(name, "is missing or damaged") for name in damaged]
        return Verdict(f"{damaged[0]} is missing or damaged.", offenders)
    return Verdict(f"All {len(files):,} files matched their digests when they were last read.")


def release_freshness(published: Published, inputs: Inputs) -> Verdict:
    """A build would publish this release again: no shard, model or setting has changed."""
    if not all(map(inputs.known_contract, inputs.contract_kinds)):
        raise ModelError("The model's weights are not on this machine. A build fetches them.")
    plan, release_id = make_plan(inputs), published.release.id
    if plan.release and plan.release.release == release_id:
        return Verdict(f"Release {release_id} is up to date.")
    released = published.provenance.partition_receipts
    offenders = []
    for shard in plan.planned:
        path, receipts = shard.partition.key, shard.partition.receipts
        keys = {stage: receipt.spec.key for stage, receipt in receipts.items()}
        if path not in released:
            offenders.append(Offender(path, shard.problem or "is new"))
        elif stale := [s for s in STAGES if keys.get(s) != released[path].get(s)] or shard.missing:
            offenders.append(Offender(path, shard.problem or f"is stale from {stale[0]} on"))
    listed = {partition.key for partition in plan.partitions}
    offenders += [Offender(path, "is orphaned") for path in released if path not in listed]
    why = "has other split settings, locations or files"
    if published.provenance.spec.inputs.get("exclusions") not in (None, inputs.exclusions.digest):
        why = "was built under other exclusions"
    return Verdict(
        f'Release {release_id} is stale. "mm-assets plan" says why.',
        offenders or [Offender(release_id, why)],
        warning=True,
    )
