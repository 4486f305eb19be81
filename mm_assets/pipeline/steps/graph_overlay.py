"""Checks a shard against the overlay file that completes it, if it needs one."""

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.pipeline.worker import Worker


def reads(inputs: Inputs, partition: PartitionState) -> dict[str, str]:
    digests = {}
    if overlay := inputs.source.overlay_for(partition.facts):
        digests["overlay"] = overlay.sha256
        digests["overlay_path"] = overlay.path
        digests["overlay_columns"] = ", ".join(overlay.columns)
        if overlay.pictures_sha256:
            digests["overlay_pictures"] = overlay.pictures_sha256
    return digests


def verify_overlay(worker: Worker, partition: PartitionState) -> Product:
    source = worker.inputs.source
    overlay = source.overlay_for(partition.facts)
    if overlay is None:
        return Product({}, {})
    source.verify_overlay(partition.facts, overlay)
    return Product({}, overlay.model_dump())


STAGE = CpuStage(
    name="graph_overlay",
    version=2,
    after="source_shards",
    settings=("columns",),
    reads=reads,
    run=verify_overlay,
)
