"""One build: it holds the store's lock, and has a method for each kind of step in `graph.py`."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

from mm_assets.encoders.running.devices import resolve_devices
from mm_assets.errors import CHANGED, ShardError, StoreError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.pipeline.choosing import where
from mm_assets.pipeline.choosing.selection import with_left_out
from mm_assets.pipeline.choosing.signs import learn_purged
from mm_assets.pipeline.draft import add_to_draft, end_draft
from mm_assets.pipeline.executors.memory import few_kernels
from mm_assets.pipeline.executors.pool import open_pool
from mm_assets.pipeline.executors.process import IdleProcesses
from mm_assets.pipeline.executors.scheduling import Job, Outcome, run_cpu_stage, run_model_stage
from mm_assets.pipeline.executors.tasks import ChunkResult
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.losses import refuse_losses
from mm_assets.pipeline.planning.plan import Plan, make_plan, plan_partition, plan_partitions
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.readable import require_readable
from mm_assets.pipeline.scanning import scan
from mm_assets.pipeline.steps.cache_release import publish_release
from mm_assets.pipeline.steps.contracts import record_contract
from mm_assets.pipeline.steps.order import STAGES, wanted_stages
from mm_assets.pipeline.steps.proof import record_proof
from mm_assets.pipeline.steps.split_manifest import Manifest, build_manifest
from mm_assets.pipeline.steps.stage import CpuStage, ModelStage, Stage
from mm_assets.pipeline.undecodable import ClipsRejected
from mm_assets.settings.resolution import Resolved
from mm_assets.store.contract import Contract
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.last_build import LAST_ATTEMPT, LAST_BUILD, save_settings
from mm_assets.store.records import WhoAndWhen
from mm_assets.store.releases import Gate, Provenance, current_id, readable_current
from mm_assets.store.rollbacks import end_hold, undone_by
from mm_assets.store.store import Store


class ExclusionsChanged(StoreError):
    """The build has forgotten all that it planned under the old ones, and must begin again."""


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
        self.partitions: dict[str, PartitionState] = {}
        self.failures: dict[str, str] = {}
        """The cause, by partition."""
        self.built: set[tuple[str, str]] = set()
        """The stage and the partition's key of each new receipt."""
        self.computed: Counter[str] = Counter()
        """Entries that went through a model, by stage."""
        self.clips_encoded = 0
        self.contracts: dict[str, Contract] = {}
        self.manifest: Manifest | None = None
        self.release: Provenance | None = None
        self.idle = IdleProcesses()
        self._resolved, self._resolve_again = resolved, resolve_again
        self._waited = False
        self._chunks: dict[str, dict[str, list[ChunkResult]]] = {}
        self._keys: list[str] = []
        self._until: str | None = None

    def __enter__(self) -> Self:
        store, timeout = self.inputs.store, self.inputs.settings.lock_timeout
        with ExitStack() as stack, explained_disk_errors(store.location):
            stack.enter_context(few_kernels())
            stack.callback(self.idle.close)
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
            stack.enter_context(self.inputs.listings.lent())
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
        scan(self.inputs, self.run_id, self.idle)
        self._keep(self.inputs.partitions)
        for name in settings.dataset_names:
            require_readable(self.inputs, name)

    def require_device(self) -> None:
        """One that is not there should not take hours of validation to find out."""
        settings = self.inputs.settings
        if not settings.dask_scheduler and settings.device != "auto":
            resolve_devices(settings)

    def _wait(self, holder: str) -> None:
        self._waited = True
        self.progress.say(f"Waiting: the store is held by {holder}.")

    @property
    def worked(self) -> bool:
        return bool(self.built or self.manifest)

    def begin(self, steps: Sequence[str], keys: Collection[str] | None) -> None:
        """Finds the work that is done already. That may be all of it, and then sets `release`."""
        stages = [name for name in steps if name in STAGES]
        self._until = None if "split_manifest" in steps else (stages or list(STAGES)[:1])[-1]
        if self._until and keys is not None:
            self._keys = [key for key in self.partitions if key in keys]
        elif stages:
            self._keys = self.plan(self._until).stale
        if not self.release:
            self._draft()

    def plan(self, until: str | None = None) -> Plan:
        plan = make_plan(self.inputs, until, self.progress)
        self._keep(plan.partitions)
        if plan.release:
            self._conclude(plan.release)
        elif plan.stale and not until:
            self.require_device()
        return plan

    def run_contract(self, kind: str) -> None:
        record_contract(self.inputs, kind, self.run_id)
        self.contracts[kind] = self.inputs.contract(kind)

    def run_stage(self, name: str) -> Iterator[tuple[str, str]]:
        """Yields what it adds to `built`. A partition that fails joins `failures`."""
        stage = STAGES[name]
        if stage not in wanted_stages(self.inputs.settings):
            return
        if isinstance(stage, ModelStage) and self._lacking(name):
            self.idle.close()  # The model may need their memory.
            # What is left out is found first, so that the model spends no time on it.
            yield from self.run_stage("eval_overlap")
            earlier = wanted_stages(self.inputs.settings, "tokenized_rows")
            known = plan_partitions(self.inputs, earlier, self.partitions.values())
            self._keep(with_left_out(self.inputs, [one.partition for one in known]))
        jobs: list[Job] = []
        for key in self._lacking(name):
            planned = plan_partition(self.inputs, [stage], self.partitions[key])
            self.partitions[key] = partition = planned.partition
            if planned.problem:
                self.failures[key] = planned.problem
            elif planned.missing and (spec := stage.spec(self.inputs, partition)):
                jobs.append((partition, spec))
        self._draft()
        if jobs and stage.contract == "encoder":
            record_proof(self.inputs, self.partitions.values(), self.run_id)
        is_outdated = False
        for outcome in self._run(stage, jobs) if jobs else ():
            key = outcome.partition_key
            self.computed[name] += outcome.computed
            self.clips_encoded += outcome.clips
            if isinstance(outcome.result, ClipsRejected):
                is_outdated = True
            elif isinstance(outcome.result, ShardError):
                self.failures[key] = str(outcome.result)
            else:
                self.partitions[key] = self.partitions[key].extended(outcome.result)
                self.built.add((name, key))
                yield name, key
        if is_outdated:
            self.progress.say("Rejecting the rows of clips whose chosen frames do not decode.")
            self.inputs.clip_notes.cache_clear()
            self._keep(self.inputs.partitions)
            raise ClipsRejected

    def raise_failures(self) -> None:
        if self.failures:
            causes = [cause for _, cause in sorted(self.failures.items())]
            noun = "partitions" if len(self.partitions) > len(self.inputs.shards) else "shards"
            count = f"{len(causes)} of {len(self.partitions)} {noun} failed"
            ending = f"{count}, so no release was published. Work on the others is kept."
            raise ShardError("\n".join([*dict.fromkeys(causes), ending]))

    def run_manifest(self) -> None:
        """Plans afresh first, which catches a shard that changed after its own stages were done."""
        self.raise_failures()
        self._require_same_exclusions()
        self.inputs.listings.expire()
        self.inputs.clip_notes.cache_clear()
        afresh = [replace(one, receipts={}, left_out=()) for one in self.partitions.values()]
        for planned in plan_partitions(self.inputs, wanted_stages(self.inputs.settings), afresh):
            key = planned.partition.key
            self.partitions[key] = planned.partition
            if planned.missing:
                self.failures[key] = planned.problem or f"{key} {CHANGED}."
        self.raise_failures()
        self.manifest = build_manifest(self.inputs, list(self.partitions.values()), self.run_id)

    def run_release(self, gate: Gate) -> None:
        """`exclude` takes no lock, so this looks just before `current` moves, and just after.

        Between those two looks, readers refuse a release that lists an excluded sample.
        """

        def passing(store: Store, release_id: str) -> None:
            gate(store, release_id)
            self._require_same_exclusions()
            if not self.inputs.settings.max_source_shards:
                # Before `current` moves, or after a kill the automation would move it back.
                save_settings(store, LAST_BUILD, self._resolved)

        assert self.manifest
        inputs, partitions = self.inputs, list(self.partitions.values())
        current = readable_current(inputs.store)
        refuse_losses(inputs, partitions, current[0] if current else None)
        self._conclude(publish_release(inputs, partitions, self.manifest, self.run_id, passing))
        learn_purged(inputs.store, inputs.exclusions)

    def _conclude(self, release: Provenance) -> None:
        self._require_same_exclusions()
        self.release, self.contracts, store = release, dict(release.contracts), self.inputs.store
        if release.release == current_id(store):
            save_settings(store, LAST_BUILD, self._resolved)
            if hold := undone_by(store, release.release):
                self.progress.say(
                    f"Release {release.release} was rolled back, and is now current again, since "
                    "the data and the settings are still those that made it. To go back, run "
                    f'"mm-assets rollback {hold.release}".'
                )
            end_hold(store)
            end_draft(self.inputs)

    def _require_same_exclusions(self) -> None:
        known = self.inputs.exclusions
        if Exclusions(self.inputs.store.files, known.journal.files).digest != known.digest:
            self.progress.say("The exclusions have changed during the build, which follows them.")
            del self.inputs.exclusions
            self.inputs.chosen.clear()
            raise ExclusionsChanged

    def _keep(self, partitions: Sequence[PartitionState]) -> None:
        self.partitions = {partition.key: partition for partition in partitions}

    def _lacking(self, stage: str) -> list[str]:
        healthy = (key for key in self._keys if key not in self.failures)
        return [key for key in healthy if stage not in self.partitions[key].receipts]

    def _draft(self) -> None:
        add_to_draft(self.inputs, self.run_id, self.partitions.values(), self._until)

    def _run(self, stage: Stage, jobs: Sequence[Job]) -> Iterator[Outcome]:
        size = stage.size if isinstance(stage, CpuStage) and stage.in_processes else None
        rows = sum(size(partition) for partition, _ in jobs) if size and len(jobs) > 1 else 0
        idle = self.idle if rows else None
        with open_pool(self.inputs, self.run_id, self.progress, rows, idle) as pool:
            if isinstance(stage, ModelStage):
                chunks = self._chunks.setdefault(stage.name, defaultdict(list))
                yield from run_model_stage(
                    self.inputs, stage, jobs, pool, self.progress, self.run_id, chunks
                )
            else:
                assert isinstance(stage, CpuStage)
                yield from run_cpu_stage(stage, jobs, pool, self.progress)


def holder_label(purpose: str) -> str:
    now = WhoAndWhen.now()
    return f"{purpose} (process {os.getpid()} of {now.who}, since {now.when:%Y-%m-%d %H:%M:%S} UTC)"
