"""Records what a partition's rows are, and where. The shard itself is never copied."""

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.pipeline.worker import Worker


def reads(inputs: Inputs, partition: PartitionState) -> dict[str, str]:
    facts = inputs.source.inspect(partition.key)
    found = {
        "path": facts.path,
        "shard": facts.sha256,
        "first_row": facts.first_row,
        "layout": facts.layout,
        "picture_root": facts.picture_root,
        "pictures": facts.pictures_sha256,
        "description": facts.description_sha256,
    }
    return {name: str(value) for name, value in found.items() if value}


def record_partition(worker: Worker, partition: PartitionState) -> Product:
    return Product({}, worker.inputs.source.inspect(partition.key).model_dump())


STAGE = CpuStage(name="source_shards", version=3, after=None, reads=reads, run=record_partition)
