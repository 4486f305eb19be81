"""The steps of a build. `building.build` and the Dagster assets both run this list."""

from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass

from mm_assets.lineage.checks import require_sound
from mm_assets.pipeline.build import Build, ExclusionsChanged
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.pipeline.steps.stage import Stage
from mm_assets.pipeline.undecodable import ClipsRejected


@dataclass(frozen=True)
class Step:
    """One asset. Most have a module of the same name in `pipeline/steps/`."""

    deps: tuple[str, ...] = ()
    run: Callable[[Build], None] | None = None
    """A stage of partitions needs none, nor does an asset that only shows what the store holds."""


_CONTRACTS = {
    "tokenizer_contract": Step(run=lambda build: build.run_contract("tokenizer")),
    "encoder_contract": Step(run=lambda build: build.run_contract("encoder")),
}


def _of_stage(stage: Stage) -> Step:
    named = (stage.after, f"{stage.contract}_contract")
    return Step(tuple(name for name in (*STAGES, *_CONTRACTS) if name in named))


_LAST_STAGES = [name for name in STAGES if all(one.after != name for one in STAGES.values())]
STEPS = {
    **_CONTRACTS,
    "exclusions": Step(),
    **{name: _of_stage(stage) for name, stage in STAGES.items()},
    "split_manifest": Step((*_LAST_STAGES, "exclusions"), Build.run_manifest),
    "cache_release": Step(("split_manifest",), lambda build: build.run_release(require_sound)),
    "dataset_card": Step(("cache_release",)),
}
"""Each comes after all that it needs."""


def needed_for(targets: Iterable[str]) -> list[str]:
    """These steps and all that they are made from, in the order in which they run."""
    needed = set(targets)
    for name, step in reversed(STEPS.items()):
        needed.update(step.deps if name in needed else ())
    return [name for name in STEPS if name in needed]


def run_steps(
    build: Build, targets: Iterable[str] = STEPS, keys: Collection[str] | None = None
) -> Generator[tuple[str, str]]:
    """Makes what `targets` lack. Yields the stage and the partition's key of each new receipt.

    `keys` narrows the work to some partitions, unless it is to reach the manifest, which takes all.
    A shard that fails is left behind, and the error comes once the others have finished.
    """
    names = needed_for(targets)
    while True:
        with suppress(ExclusionsChanged, ClipsRejected):
            build.begin(names, keys)
            for name in () if build.release else names:
                if name in STAGES:
                    yield from build.run_stage(name)
                elif run := STEPS[name].run:
                    run(build)
            build.raise_failures()
            return
