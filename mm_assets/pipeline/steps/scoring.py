"""What the stages share that put whole samples through a model."""

from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial

import numpy as np

from mm_assets.conversation import Request
from mm_assets.errors import working_on
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.requests import media_job, noting_damage
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.pipeline.worker import Worker
from mm_assets.sources.rows import Row
from mm_assets.store.contract import Contract
from mm_assets.store.formats.tables import read_table, stream_rows
from mm_assets.store.formats.tensors import RowType
from mm_assets.store.formats.tokens import Tokens


def scoring_stage(
    name: str, model: str, outputs: Callable[[Contract], dict[str, RowType]]
) -> ModelStage:
    return ModelStage(
        name=name,
        version=2,
        after="tokenized_rows",
        contract=model,
        switch=f"{model}_model",
        unit="samples",
        takes=("samples",),
        outputs=outputs,
        key_column="content_key",
        rows_column="supervised_tokens",
        uses_column="content_key",
        compute=partial(_compute, model),
    )


def _compute(
    model: str, worker: Worker, partition: PartitionState, keys: Set[bytes]
) -> Iterator[tuple[bytes, Mapping[str, np.ndarray]]]:
    from mm_assets.encoders.teacher.batching import Sample, score_samples

    inputs = worker.inputs
    scorer = worker.warm(model, partial(inputs.model.load_scorer, model))
    # Scores outlive this file, so they must be of the very tokens that their keys name.
    tokens = Tokens(inputs.store.checked(partition.file("tokens")), {})
    columns = ["content_key", "row", "media_names", "feature_keys"]
    samples = read_table(inputs.store, partition.file("samples"), columns).to_pylist()
    requests = {one["key"]: one for one in stream_rows(inputs.store, partition.file("requests"))}
    indexes = {bytes.fromhex(sample["content_key"]): i for i, sample in enumerate(samples)}
    wanted = {samples[indexes[key]]["row"]: key for key in keys}

    def sample_of(row: Row) -> Sample:
        key, where = wanted[row.number], f"{partition.shard.path}, row {row.number}"
        sample = samples[indexes[key]]
        with working_on(where):
            media = [
                media_job(row, name, Request.from_stored(requests[feature_key]), where)
                for name, feature_key in zip(
                    sample["media_names"], sample["feature_keys"], strict=True
                )
            ]
        media = [noting_damage(worker, job) for job in media]
        return Sample(key, tokens.replies(indexes[key]), media, where)

    yield from score_samples(
        scorer,
        map(sample_of, partition.rows(inputs.source, wanted.keys())),
        max_patches=inputs.settings.max_vision_patch_tokens,
        threads=worker.threads,
    )
