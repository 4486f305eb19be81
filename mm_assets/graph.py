"""The steps of a build. `building.build` and the Dagster assets both run this list."""

from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass

from mm_assets.lineage.checks import require_sound
from mm_assets.pipeline.build import Build, ExclusionsChanged
from mm_assets.pipeline.steps.order import STAGES

_MODEL = ("pytorch", "gpu")


@dataclass(frozen=True)
class Step:
    """One asset. Most have a module of the same name in `pipeline/steps/`."""

    name: str
    deps: tuple[str, ...]
    kinds: tuple[str, ...]
    description: str
    run: Callable[[Build], object] = lambda build: None
    """Left out by a stage of partitions, and by an asset that only shows what the store holds."""


STEPS = {
    step.name: step
    for step in (
        Step(
            "tokenizer_contract",
            (),
            ("huggingface",),
            "One record per store: the vocabulary, template and geometry that tokens are made "
            "with.",
            lambda build: build.run_contract("tokenizer"),
        ),
        Step(
            "encoder_contract",
            (),
            ("huggingface",),
            "One record per store: the tower's weights, the normalisation and the precision.",
            lambda build: build.run_contract("encoder"),
        ),
        Step(
            "exclusions",
            (),
            ("json",),
            "The pictures and samples that `mm-assets exclude` has recorded. No release lists "
            "them.",
        ),
        Step(
            "source_shards",
            (),
            ("parquet",),
            "One record per partition: digest, rows, fields, layout and picture root.",
        ),
        Step(
            "graph_overlay",
            ("source_shards",),
            ("parquet",),
            "One record per partition: the overlay that completes a Zebra-CoT shard, row by row.",
        ),
        Step(
            "validated_rows",
            ("graph_overlay",),
            ("parquet",),
            "One conversation per accepted row, with its ids and its pictures' digests; and "
            "rejects.",
        ),
        Step(
            "eval_overlap",
            ("validated_rows",),
            ("parquet",),
            "Off unless `eval_sets` is set. The rows that repeat an evaluation picture or "
            "question.",
        ),
        Step(
            "tokenized_rows",
            ("validated_rows", "tokenizer_contract"),
            ("huggingface",),
            "One sample per row that fits: cap, grids, ids and labels, from image sizes alone.",
        ),
        Step(
            "encoded_cache",
            ("tokenized_rows", "encoder_contract"),
            _MODEL,
            "One entry per distinct image of a partition: its features. No image is encoded twice.",
        ),
        Step(
            "teacher_topk",
            ("tokenized_rows",),
            _MODEL,
            "Off unless `teacher_model` is set. One row per supervised token: a teacher's top-k.",
        ),
        Step(
            "reference_logprobs",
            ("tokenized_rows",),
            _MODEL,
            "Off unless `reference_model` is set. One row per taught token of both replies, for "
            "DPO.",
        ),
        Step(
            "split_manifest",
            ("encoded_cache", "teacher_topk", "reference_logprobs", "eval_overlap", "exclusions"),
            ("parquet",),
            "One row per sample, with its split. A group that a release has placed never moves.",
            Build.run_manifest,
        ),
        Step(
            "cache_release",
            ("split_manifest",),
            ("json",),
            "One immutable record naming every file of the cache by digest. `open_cache` reads it.",
            lambda build: build.run_release(require_sound),
        ),
        Step(
            "dataset_card",
            ("cache_release",),
            ("markdown",),
            "The current release's dataset card and Croissant metadata, with each dataset's "
            "licence.",
        ),
    )
}
"""Each comes after all that it needs."""


def needed_for(targets: Iterable[str]) -> list[str]:
    """These steps and all that they are made from, in the order in which they run."""
    needed = set(targets)
    for step in reversed(STEPS.values()):
        needed.update(step.deps if step.name in needed else ())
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
        with suppress(ExclusionsChanged):
            build.begin(names, keys)
            for name in () if build.release else names:
                if name in STAGES:
                    yield from build.run_stage(name)
                else:
                    STEPS[name].run(build)
            build.raise_failures()
            return
