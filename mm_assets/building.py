"""A whole build as one call. `mm-assets build` prints what it returns."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from typing import Any

from mm_assets.graph import STEPS, run_steps
from mm_assets.io.disk import explained_disk_errors
from mm_assets.lineage.takedown.blanking import blank_purged
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.choosing.selection import provisional_summary
from mm_assets.pipeline.head_start import head_start
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.rejects import all_reasons, require_samples, way_out
from mm_assets.pipeline.steps.order import wanted_stages
from mm_assets.pipeline.warnings import build_warnings, split_warnings
from mm_assets.settings.resolution import Resolved
from mm_assets.store.releases import current_id


def build(
    resolve: Callable[[], Resolved],
    *,
    until: str | None = None,
    progress: Progress | None = None,
    history: bool = True,
) -> dict[str, Any]:
    """Builds what is stale and publishes a release, or stops after the stage `until`.

    `resolve` gives the settings, and is asked again after a wait for another build, whose settings
    may stay. With `history`, Dagster is told of the outcome last, which also runs the checks that
    only warn.
    """
    resolved = resolve()
    with ExitStack() as stack:
        stack.enter_context(explained_disk_errors(resolved.settings.store))
        running = stack.enter_context(Build(resolved, str(uuid.uuid4()), progress, resolve))
        stack.callback(_blank_purged, running)
        stages = [stage.name for stage in wanted_stages(running.inputs.settings, until)]
        targets = stages if until else list(STEPS)
        with nullcontext() if until else head_start(running):
            if history:
                from mm_assets.defs.history.recording import recording

                stack.enter_context(recording(running, targets))
        for _ in run_steps(running, targets):
            pass
        return _summary(running)


def _blank_purged(build: Build) -> None:
    """A new row from memory is stored before validation finds that it holds purged content."""
    receipts = (
        one for partition in build.partitions.values() for one in partition.receipts.values()
    )
    blank_purged(build.inputs.store, build.inputs.exclusions, receipts)


def _summary(build: Build) -> dict[str, Any]:
    shards, store, release = build.inputs.shards, build.inputs.store, build.release
    summary = release.summary if release else {}
    # These compare a release with the one before, so only the build that published it tells them.
    changes = summary if build.worked else {}
    partitions = list(build.partitions.values())
    require_samples(build.inputs, partitions)
    keys = {key for _, key in build.built}
    built = {build.partitions[key].shard.path for key in keys}
    warnings = [*build_warnings(build.inputs, partitions), *split_warnings(summary)]
    summary = summary or provisional_summary(build.inputs, partitions)
    configs = summary["configs"]
    clips = build.clips_encoded
    encoded = build.computed["encoded_cache"] - clips
    return {
        "release": release and release.release,
        "current": release is not None and release.release == current_id(store),
        "partial": build.inputs.settings.max_source_shards is not None,
        "store": store.location,
        "run_id": build.run_id if build.worked else None,
        "rows": sum(counts["rows"] for counts in configs.values()),
        "rejected": sum(counts["rejected"] for counts in configs.values()),
        "ways_out": {reason: way_out(build.inputs, reason) for reason in all_reasons(configs)},
        "left_out": summary.get("left_out", {}),
        "duplicates": summary.get("duplicates", 0),
        "shards_built": len(built),
        "shards_reused": len(shards) - len(built),
        "shards_removed": changes.get("shards_removed", 0),
        "partitions": len(partitions),
        "partitions_built": len(keys),
        "images_encoded": encoded,
        "images_reused": max(0, summary.get("distinct_images", 0) - encoded),
        "videos_encoded": clips,
        "videos_reused": max(0, summary.get("distinct_videos", 0) - clips),
        "teacher_samples_scored": build.computed["teacher_topk"],
        "reference_samples_scored": build.computed["reference_logprobs"],
        "groups_left_train": changes.get("groups_left_train", 0),
        "groups_joined_train": changes.get("groups_joined_train", 0),
        "untrained": bool(release and release.contracts["encoder"].details.get("untrained")),
        "configs": configs,
        "warnings": list(map(asdict, warnings)),
    }
