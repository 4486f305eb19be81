"""What a build did, as `build --json` reports it."""

from dataclasses import asdict
from typing import Any

from mm_assets.pipeline.build import Build
from mm_assets.pipeline.rejects import count_by_config, require_samples
from mm_assets.pipeline.warnings import build_warnings, split_warnings
from mm_assets.store.releases import current_id


def summarise(build: Build) -> dict[str, Any]:
    shards, store, release = build.inputs.shards, build.inputs.store, build.release
    summary = release.summary if release else {}
    # These compare a release with the one before, so only the build that published it tells them.
    changes = summary if build.worked else {}
    partitions = list(build.partitions.values())
    require_samples(store, partitions)
    keys = {key for _, key in build.built}
    built = {build.partitions[key].shard.path for key in keys}
    warnings = [*build_warnings(build.inputs, partitions), *split_warnings(summary)]
    configs = summary.get("configs") or count_by_config(partitions)
    encoded = build.computed["encoded_cache"]
    return {
        "release": release and release.release,
        "current": release is not None and release.release == current_id(store),
        "partial": build.inputs.settings.max_source_shards is not None,
        "store": store.location,
        "run_id": build.run_id if build.worked else None,
        "rows": sum(counts["rows"] for counts in configs.values()),
        "rejected": sum(counts["rejected"] for counts in configs.values()),
        "left_out": summary.get("left_out", {}),
        "duplicates": summary.get("duplicates", 0),
        "shards_built": len(built),
        "shards_reused": len(shards) - len(built),
        "shards_removed": changes.get("shards_removed", 0),
        "partitions": len(partitions),
        "partitions_built": len(keys),
        "images_encoded": encoded,
        "images_reused": max(0, summary.get("distinct_images", 0) - encoded),
        "teacher_samples_scored": build.computed["teacher_topk"],
        "reference_samples_scored": build.computed["reference_logprobs"],
        "groups_left_train": changes.get("groups_left_train", 0),
        "groups_joined_train": changes.get("groups_joined_train", 0),
        "untrained": bool(release and release.contracts["encoder"].details.get("untrained")),
        "configs": configs,
        "warnings": list(map(asdict, warnings)),
    }
