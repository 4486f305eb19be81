"""What a build did, as `build --json` reports it."""

from dataclasses import asdict
from typing import Any

from mm_assets.pipeline.build import Build
from mm_assets.pipeline.rejects import count_by_config, require_samples
from mm_assets.pipeline.warnings import build_warnings, proof_warnings, split_warnings
from mm_assets.store.formats.tables import read_table
from mm_assets.store.releases import Provenance, current_id


def summarise(build: Build, release: Provenance | None, ran: bool) -> dict[str, Any]:
    """`release` is None for a build that stopped short of one."""
    shards, store = build.inputs.shards, build.inputs.store
    summary = release.summary if release else {}
    partitions = [build.partition(one.key) for one in build.inputs.partitions]
    require_samples(store, partitions)
    built = {
        partition.shard.path for partition in partitions if partition.key in build.built_shards
    }
    warnings = [*build_warnings(build.inputs, partitions), *split_warnings(summary)]
    warnings += proof_warnings(build.inputs) if release else ()
    configs = summary.get("configs") or count_by_config(partitions)
    encoded = build.computed["encoded_cache"]
    return {
        "release": release and release.release,
        "current": release is not None and release.release == current_id(store),
        "partial": build.inputs.settings.max_source_shards is not None,
        "store": store.location,
        "run_id": build.run_id if ran else None,
        "rows": sum(counts["rows"] for counts in configs.values()),
        "rejected": sum(counts["rejected"] for counts in configs.values()),
        "left_out": summary.get("left_out", {}),
        "duplicates": summary.get("duplicates", 0),
        "shards_built": len(built),
        "shards_reused": len(shards) - len(built),
        "shards_removed": summary.get("shards_removed", 0) if ran else 0,
        "partitions": len(partitions),
        "partitions_built": len(build.built_shards),
        "images_encoded": encoded,
        "images_reused": max(0, summary.get("distinct_images", 0) - encoded),
        "teacher_samples_scored": build.computed["teacher_topk"],
        "reference_samples_scored": build.computed["reference_logprobs"],
        "groups_left_train": summary.get("groups_left_train", 0) if ran else 0,
        "groups_joined_train": summary.get("groups_joined_train", 0) if ran else 0,
        "untrained": bool(release and release.contracts["encoder"].details.get("untrained")),
        "configs": configs,
        "warnings": list(map(asdict, warnings)),
    }


def typical_sample(build: Build) -> str | None:
    """The id of an early sample that is not left out, with a picture if one has any."""
    for partition in (build.partition(one.key) for one in build.inputs.partitions):
        table = read_table(
            build.inputs.store, partition.file("samples"), ["sample_id", "feature_keys"]
        )
        kept = [row for n, row in enumerate(table.to_pylist()) if n not in partition.left_out]
        if kept:
            return next((row for row in kept if row["feature_keys"]), kept[0])["sample_id"]
    return None
