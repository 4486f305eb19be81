"""One build: it holds the store's lock, and runs whichever stages it is asked for."""

import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Self

from mm_assets.encoders.running.devices import resolve_devices
from mm_assets.errors import CHANGED, MMAssetsError, SettingsError, ShardError, StoreError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.pipeline.choosing import where
from mm_assets.pipeline.choosing.selection import with_left_out
from mm_assets.pipeline.choosing.signs import learn_purged
from mm_assets.pipeline.executors.assignment import Job
from mm_assets.pipeline.executors.local import LocalPool
from mm_assets.pipeline.executors.scheduling import Outcome, run_cpu_stage, run_model_stage
from mm_assets.pipeline.executors.worker import Pool
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.planning.plan import Plan, make_plan, plan_partition, plan_partitions
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.steps.cache_release import publish_release
from mm_assets.pipeline.steps.contracts import record_contract
from mm_assets.pipeline.steps.order import STAGES, wanted_stages
from mm_assets.pipeline.steps.proof import proof_spec, record_proof
from mm_assets.pipeline.steps.split_manifest import Manifest, build_manifest
from mm_assets.pipeline.steps.stage import CpuStage, ModelStage, Stage
from mm_assets.settings.resolution import Resolved
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.last_build import LAST_ATTEMPT, LAST_BUILD, save_settings
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import WhoAndWhen
from mm_assets.store.releases import Gate, Provenance, current_id
from mm_assets.store.rollbacks import end_hold
from mm_assets.store.store import Store

_SHOWN = 10


class _Outdated(StoreError):
    """The exclusions have changed since a release was put together."""


class Build:
    def __init__(
        self,
        resolved: Resolved,
        run_id: str,
        progress: Progress | None = None,
        resolve_again: Callable[[], Resolved] | None = None,
    ) -> None:
        """`resolve_again` is for settings that come from the last build, which a wait outdates."""
        self.progress = progress or Progress()
        self.inputs = Inputs(resolved.settings, progress=self.progress)
        self.run_id = run_id
        self.failures: dict[str, str] = {}
        self.built_shards: set[str] = set()
        self.discovered: set[str] = set()
        """Partitions that Dagster did not know when the run was launched."""
        self.computed: Counter[str] = Counter()
        """Entries that went through a model, by stage."""
        self._resolved, self._resolve_again = resolved, resolve_again
        self._waited = False
        self._first_stale: list[str] | None = None
        self._partitions: dict[str, PartitionState] = {}
        self._manifest: Manifest | None = None

    def __enter__(self) -> Self:
        store, timeout = self.inputs.store, self.inputs.settings.lock_timeout
        with ExitStack() as stack, explained_disk_errors(store.location):
            self._look()
            stack.enter_context(
                store.files.lock(holder_label(f"run {self.run_id}"), timeout, self._wait)
            )
            vars(store).pop("purged", None)  # A purge may have come before the lock.
            if self._waited:
                self._resolved = self._resolve_again() if self._resolve_again else self._resolved
                self.inputs = Inputs(self._resolved.settings, store=store, progress=self.progress)
                self._look()
            store.mark()
            save_settings(store, LAST_ATTEMPT, self._resolved)
            learn_purged(store, self.inputs.exclusions)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _look(self) -> None:
        """Checks the settings, before anything is written."""
        # In the order of their cost, so that a mistake shows before a large shard is read.
        _, settings = self.inputs.shards, self.inputs.settings
        for condition in filter(None, (settings.of(n).where for n in settings.dataset_names)):
            where.parse(condition)
        self.inputs.eval_sets.parts()
        self.inputs.contract("tokenizer")
        self.inputs.model.require_scorers()
        self._partitions = {partition.key: partition for partition in self.inputs.partitions}
        self._require_readable()

    def _require_readable(self) -> None:
        """`columns` or `layout` is at fault if, under it, no shard of a dataset can be read."""
        for name in self.inputs.settings.dataset_names:
            given = [
                n for n, v in self.inputs.settings.of(name).pick("columns", "layout").items() if v
            ]
            failures = []
            for shard in (s for s in self.inputs.shards if given and s.dataset == name):
                try:
                    self.inputs.source.inspect(shard.path)
                    break
                except ShardError as error:
                    failures.append(error)
            else:
                if failures:
                    raise ShardError(
                        f"No shard can be read under the setting {given[0]}. {failures[0]}"
                    )

    def require_device(self) -> None:
        """One that is not there should not take hours of validation to find out."""
        settings = self.inputs.settings
        if not settings.dask_scheduler and settings.device != "auto":
            resolve_devices(settings)

    def _wait(self, holder: str) -> None:
        self._waited = True
        self.progress.say(f"Waiting: the store is held by {holder}.")

    def plan(self, until: str | None = None) -> Plan:
        plan = make_plan(self.inputs, until, self.progress)
        while plan.release and self._follow_exclusions():
            plan = make_plan(self.inputs, until, self.progress)
        self._partitions = {partition.key: partition for partition in plan.partitions}
        self._conclude(plan.release)
        if plan.stale and not until:
            self.require_device()
        return plan

    def partition(self, shard: str) -> PartitionState:
        return self._partitions[shard]

    def run_contract(self, kind: str) -> Receipt:
        if kind == "encoder":
            self._prove()
        return record_contract(self.inputs, kind, self.run_id)

    def prepare_for(self, name: str, keys: Sequence[str]) -> list[str]:
        """Runs the earlier stages that these partitions lack, and returns those that are ready."""
        keys, after = [key for key in keys if key in self._partitions], STAGES[name].after
        if after and (
            lacking := [key for key in keys if after not in self._partitions[key].receipts]
        ):
            for _ in self.run_stage(after, lacking):
                pass
        if isinstance(STAGES[name], ModelStage):
            self._choose([key for key in keys if key not in self.failures])
        return [key for key in keys if key not in self.failures]

    def _choose(self, keys: Sequence[str]) -> None:
        """Finds out what is left out, before a model spends time on it."""
        stages = wanted_stages(self.inputs.settings, "tokenized_rows")
        for _ in self.run_stage("eval_overlap", keys) if self.inputs.settings.eval_sets else ():
            pass
        planned = plan_partitions(self.inputs, stages, self._partitions.values())
        chosen = with_left_out(self.inputs, [one.partition for one in planned])
        self._partitions = {partition.key: partition for partition in chosen}

    def run_stage(self, name: str, shards: Sequence[str]) -> Generator[tuple[str, Receipt]]:
        """Yields each partition with the stage's receipt, old or new; the rest are in `failures`.

        Earlier stages that one lacks are run first. None of them needs a GPU.
        """
        stage = STAGES[name]
        shards = self.prepare_for(name, shards)
        jobs: list[Job] = []
        for shard in shards:
            planned = plan_partition(self.inputs, [stage], self._partitions[shard])
            self._partitions[shard] = partition = planned.partition
            if planned.problem:
                self.failures[shard] = planned.problem
            elif not planned.missing:
                yield shard, partition.receipts[name]
            elif spec := stage.spec(self.inputs, partition):
                jobs.append((partition, spec))
        for outcome in self._run(stage, jobs) if jobs else ():
            self.computed[name] += outcome.computed
            if isinstance(outcome.result, ShardError):
                self.failures[outcome.shard] = str(outcome.result)
                continue
            self._partitions[outcome.shard] = self._partitions[outcome.shard].extended(
                outcome.result
            )
            self.built_shards.add(outcome.shard)
            yield outcome.shard, outcome.result

    @property
    def _noun(self) -> str:
        return "partitions" if len(self._partitions) > len(self.inputs.shards) else "shards"

    def raise_failures(self) -> None:
        if self.failures:
            causes = [cause for _, cause in sorted(self.failures.items())]
            count = f"{len(causes)} of {len(self._partitions)} {self._noun} failed"
            ending = f"{count}, so no release was published. Work on the others is kept."
            raise ShardError("\n".join([*dict.fromkeys(causes), ending]))

    def run_missing(self) -> None:
        """Whatever any partition still lacks."""
        stale = [key for key in self._stale() if key not in self.failures]
        for stage in wanted_stages(self.inputs.settings) if stale else ():
            for _ in self.run_stage(stage.name, stale):
                pass

    def stale(self, until: str | None) -> list[str]:
        """The partitions that lacked something when this was first asked."""
        if self._first_stale is None:
            self._first_stale = self._stale(until)
        return self._first_stale

    def _stale(self, until: str | None = None) -> list[str]:
        stages = wanted_stages(self.inputs.settings, until)
        planned = plan_partitions(self.inputs, stages, self._partitions.values())
        self._partitions = {one.partition.key: one.partition for one in planned}
        return [one.partition.key for one in planned if one.missing]

    def run_manifest(self) -> Manifest:
        if self._follow_exclusions():
            self.run_missing()
        if self._manifest is None:
            self._manifest = build_manifest(self.inputs, self.complete_partitions, self.run_id)
        return self._manifest

    def run_release(self, gate: Gate | None = None) -> Provenance:
        """`exclude` takes no lock, so this looks just before `current` moves, and just after.

        Between those two looks, readers refuse a release that lists an excluded sample.
        """

        def passing(store: Store, release_id: str) -> None:
            if gate:
                gate(store, release_id)
            if self._exclusions_changed():
                raise _Outdated
            if not self.inputs.settings.max_source_shards:
                # Before `current` moves, or after a kill the automation would move it back.
                save_settings(store, LAST_BUILD, self._resolved)

        while True:
            manifest, partitions = self.run_manifest(), self.complete_partitions
            with suppress(_Outdated):
                provenance = publish_release(
                    self.inputs, partitions, manifest, self.run_id, passing
                )
                if not self._exclusions_changed():
                    self._conclude(provenance)
                    learn_purged(self.inputs.store, self.inputs.exclusions)
                    return provenance

    def _exclusions_changed(self) -> bool:
        known = self.inputs.exclusions
        return Exclusions(self.inputs.store, known.journal.files).digest != known.digest

    def _follow_exclusions(self) -> bool:
        """If they have changed, forgets all that was planned under the old ones."""
        if not self._exclusions_changed():
            return False
        self.progress.say("The exclusions have changed during the build, which follows them.")
        del self.inputs.exclusions
        self.inputs.chosen.clear()
        vars(self).pop("complete_partitions", None)
        self._manifest = None
        self._partitions = {partition.key: partition for partition in self.inputs.partitions}
        return True

    def _conclude(self, release: Provenance | None) -> None:
        store = self.inputs.store
        if release and release.release == current_id(store):
            save_settings(store, LAST_BUILD, self._resolved)
            end_hold(store)

    def run_all(self) -> Provenance:
        """The whole graph, without Dagster."""
        self.run_missing()
        return self.run_release()

    @cached_property
    def complete_partitions(self) -> list[PartitionState]:
        """Planned afresh, which catches a shard that changed after its own stages were done."""
        self.raise_failures()
        stages = wanted_stages(self.inputs.settings)
        unbuilt = []
        afresh = [
            replace(partition, receipts={}, left_out=()) for partition in self._partitions.values()
        ]
        for planned in plan_partitions(self.inputs, stages, afresh):
            shard = planned.partition.key
            partition = self._partitions[shard]
            if planned.problem:
                self.failures[shard] = planned.problem
            elif planned.missing and planned.missing[0] in partition.receipts:
                self.failures[shard] = f"{shard} {CHANGED}."
            elif planned.missing:
                unbuilt.append(f"{shard} (from {planned.missing[0]} on)")
            self._partitions[shard] = planned.partition
        self.raise_failures()
        if unbuilt:
            more = [f"and {len(unbuilt) - _SHOWN} more"] if len(unbuilt) > _SHOWN else []
            raise MMAssetsError(
                f"{len(unbuilt)} {self._noun} are not built under the present settings: "
                f"{', '.join([*unbuilt[:_SHOWN], *more])}. "
                'Materialize those partitions, or run "mm-assets build".'
            )
        return list(self._partitions.values())

    def _run(self, stage: Stage, jobs: Sequence[Job]) -> Iterator[Outcome]:
        if stage.contract == "encoder":
            self._prove()
        size = stage.size if isinstance(stage, CpuStage) and stage.in_processes else None
        rows = sum(size(partition) for partition, _ in jobs) if size and len(jobs) > 1 else 0
        with closing(self._open_pool(rows)) as pool:
            if isinstance(stage, ModelStage):
                yield from run_model_stage(self.inputs, stage, jobs, pool, self.progress)
            else:
                assert isinstance(stage, CpuStage)
                yield from run_cpu_stage(stage, jobs, pool, self.progress)

    def _prove(self) -> None:
        inputs = self.inputs
        if inputs.model.family.in_transformers and not inputs.store.done(proof_spec(inputs)):
            self.progress.say("Proving that the model gets the same from features as from pixels.")
        record_proof(inputs, self.run_id)

    def _open_pool(self, rows: int) -> Pool:
        if self.inputs.settings.dask_scheduler is None:
            return LocalPool(self.inputs, self.run_id, self.progress, rows)
        if find_spec("distributed") is None:
            raise SettingsError('dask_scheduler needs Dask. Install "mm-assets[dask]".')
        from mm_assets.pipeline.executors.dask_pool import DaskPool

        return DaskPool(self.inputs, self.run_id, self.progress)


def holder_label(purpose: str) -> str:
    now = WhoAndWhen.now()
    return f"{purpose} (process {os.getpid()} of {now.who}, since {now.when:%Y-%m-%d %H:%M:%S} UTC)"
