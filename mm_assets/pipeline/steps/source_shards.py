"""Records what a shard is. The shard itself is never copied."""

from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.steps.stage import CpuStage, Product


def reads(inputs: Inputs, chain: Chain) -> dict[str, str]:
    facts = inputs.source.inspect(chain.shard.path)
    pictures = {"pictures": facts.pictures_sha256} if facts.pictures_sha256 else {}
    return {"path": facts.path, "shard": facts.sha256, **pictures}


def record_shard(worker: Worker, chain: Chain) -> Product:
    return Product({}, worker.inputs.source.inspect(chain.shard.path).model_dump())


STAGE = CpuStage(name="source_shards", version=1, after=None, reads=reads, run=record_shard)
