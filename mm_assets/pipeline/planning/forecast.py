"""A plan as `mm-assets plan` shows it: what is new, stale and orphaned, why, and at what cost."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from mm_assets.errors import ShardError
from mm_assets.pipeline.executors.scheduling import count_missing
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.planning.plan import PartitionPlan, Plan
from mm_assets.pipeline.planning.reasons import partition_reasons, release_reasons
from mm_assets.pipeline.planning.sizes import estimate
from mm_assets.pipeline.splits import named_split
from mm_assets.pipeline.steps import encoded_cache
from mm_assets.pipeline.warnings import BuildWarning, build_warnings
from mm_assets.sources.pictures.roots import IMAGE_ROOT
from mm_assets.store.releases import Provenance, readable_current

Status = Literal["new", "stale", "fresh", "orphaned", "failing"]


@dataclass(frozen=True)
class PartitionForecast:
    shard: str
    """The partition's key, under the name that `plan --json` gives it."""
    status: Status
    stages: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()
    images_to_encode: int | None = 0
    videos_to_encode: int | None = 0
    """Both are None until the partition is tokenized and the encoder's weights are at hand."""


@dataclass(frozen=True)
class FileForecast:
    shard: str
    layout: str | None
    picture_root: str | None
    """None where no row names a picture file."""
    rows: int
    partitions: int
    source_split: str | None
    fields: dict[str, str]
    """What each serves as."""


@dataclass(frozen=True)
class Forecast:
    files: list[FileForecast]
    shards: list[PartitionForecast]
    release: str | None
    """The release, if it is up to date."""
    release_reasons: list[str]
    estimated_bytes: int
    estimated_tokens: int
    estimated_videos: int
    estimated_video_frames: int
    estimated_video_tokens: int
    estimated_video_bytes: int
    warnings: list[BuildWarning]


def forecast(inputs: Inputs, plan: Plan) -> Forecast:
    current = readable_current(inputs.store)
    before = current[1] if current else None
    counts = _to_encode(inputs, plan)
    estimated, problems = estimate(inputs, plan)
    planned = (replace(p, problem=problems.get(p.partition.key, p.problem)) for p in plan.planned)
    partitions = [_partition(inputs, one, before, counts) for one in planned]
    if before and inputs.settings.max_source_shards is None:
        orphans = before.partition_receipts.keys() - {
            partition.key for partition in plan.partitions
        }
        partitions += [PartitionForecast(key, "orphaned") for key in sorted(orphans)]
    reasons = []
    if not plan.release and not plan.stale:
        reasons = release_reasons(inputs, plan, before) if before else ["there is none yet"]
    release = plan.release.release if plan.release else None
    sizes = {f"estimated_{name}": size for name, size in vars(estimated).items()}
    warnings = build_warnings(inputs, plan.partitions)
    return Forecast(_files(inputs, plan), partitions, release, reasons, **sizes, warnings=warnings)


def _files(inputs: Inputs, plan: Plan) -> list[FileForecast]:
    files = []
    readable = (one.partition for one in plan.planned if not one.problem)
    for path, partitions in groupby(readable, lambda partition: partition.shard.path):
        with suppress(ShardError):
            parts = [c.facts if c.receipts else inputs.source.inspect(c.key) for c in partitions]
            root = next((part.picture_root for part in parts if part.picture_root), None)
            root = inputs.settings.image_root if root == IMAGE_ROOT else root
            split = named_split(inputs, parts[0])
            rows = sum(part.rows for part in parts)
            layout = inputs.source.layout_of(path)
            fields = layout.uses(tuple(parts[0].columns)) if layout else {}
            files.append(FileForecast(path, parts[0].layout, root, rows, len(parts), split, fields))
    return files


def _partition(
    inputs: Inputs,
    planned: PartitionPlan,
    before: Provenance | None,
    counts: dict[str, tuple[int, int]],
) -> PartitionForecast:
    key = planned.partition.key
    count = counts.get(key, (None, None)) if encoded_cache.STAGE.name in planned.missing else (0, 0)
    if planned.problem:
        return PartitionForecast(key, "failing", planned.missing, (planned.problem,), *count)
    if not planned.missing:
        return PartitionForecast(key, "fresh")
    if before is None or key not in before.partition_receipts:
        return PartitionForecast(key, "new", planned.missing, (), *count)
    reasons = tuple(partition_reasons(inputs, planned, before))
    return PartitionForecast(key, "stale", planned.missing, reasons, *count)


def _to_encode(inputs: Inputs, plan: Plan) -> dict[str, tuple[int, int]]:
    stage = encoded_cache.STAGE
    lacking = (one.partition for one in plan.planned if stage.name in one.missing)
    jobs = [(one, spec) for one in lacking if (spec := stage.spec(inputs, one))]
    return count_missing(inputs, stage, jobs) if jobs else {}
