"""The one comparison of wanted keys with receipts, used by every way of starting a build."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from mm_assets.errors import ShardError
from mm_assets.pipeline.choosing.selection import with_left_out
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.steps import cache_release
from mm_assets.pipeline.steps.order import MODEL_STAGES, wanted_stages
from mm_assets.pipeline.steps.stage import Stage
from mm_assets.settings import is_url
from mm_assets.store.releases import Provenance
from mm_assets.threads import core_count, map_ahead

_REMOTE_THREADS = 16


@dataclass(frozen=True)
class PartitionPlan:
    partition: PartitionState
    missing: tuple[str, ...]
    """The stages with no receipt. Those after the first may turn out to need no work."""
    problem: str | None = None


@dataclass(frozen=True)
class Plan:
    planned: Sequence[PartitionPlan]
    release: Provenance | None
    """The release, if there is nothing left to do."""

    @property
    def stale(self) -> list[str]:
        return [one.partition.key for one in self.planned if one.missing]

    @property
    def partitions(self) -> list[PartitionState]:
        return [one.partition for one in self.planned]


def plan_partition(
    inputs: Inputs, stages: Iterable[Stage], partition: PartitionState
) -> PartitionPlan:
    """Extends a partition by the receipts that the store already has."""
    missing, problem = [], None
    for stage in stages:
        if stage.name in partition.receipts:
            continue
        try:
            spec = stage.spec(inputs, partition)
        except ShardError as error:
            spec, problem = None, str(error)
        if spec and (receipt := inputs.store.done(spec)):
            partition = partition.extended(receipt)
        else:
            missing.append(stage.name)
    return PartitionPlan(partition, tuple(missing), problem)


def plan_partitions(
    inputs: Inputs,
    stages: Sequence[Stage],
    partitions: Iterable[PartitionState],
    progress: Progress | None = None,
) -> list[PartitionPlan]:
    # With a store at a URL, the time goes in waiting for answers.
    threads = max(core_count(), _REMOTE_THREADS if is_url(inputs.store.location) else 1)

    def each(some: Iterable[PartitionState]) -> Iterator[PartitionPlan]:
        return map_ahead(partial(plan_partition, inputs, stages), some, threads, 4 * threads)

    planned, progress = [], progress or Progress()
    with inputs.store.surveying():
        for one in each(partitions):
            planned.append(one)
            progress.advance(1)
            progress.tick()
    if not any(stage.name in one.missing for one in planned for stage in MODEL_STAGES):
        return planned
    # Tables of entries with holes are found only once it is known which samples are left out.
    chosen = with_left_out(inputs, [one.partition for one in planned])
    again = each(partition for partition in chosen if partition.left_out)
    return [next(again) if c.left_out else one for c, one in zip(chosen, planned, strict=True)]


def make_plan(inputs: Inputs, until: str | None = None, progress: Progress | None = None) -> Plan:
    """Hashes new or touched shards, on all cores, and reads no other shard's contents."""
    stages = wanted_stages(inputs.settings, until)
    # A bad source, then a bad model, fails before 70 GB are hashed.
    _ = inputs.shards
    for stage in stages:
        if stage.contract:
            inputs.known_contract(stage.contract)
    partitions, progress = inputs.partitions, progress or Progress()
    progress.start("plan", len(partitions), "partitions")
    plan = Plan(plan_partitions(inputs, stages, partitions, progress), None)
    if until or plan.stale:
        return plan
    return Plan(plan.planned, cache_release.published(inputs, plan.partitions))
