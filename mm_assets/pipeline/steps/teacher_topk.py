"""A teacher's top-k distribution at each supervised position of a shard's samples."""

from collections.abc import Iterator, Mapping, Set

import numpy as np

from mm_assets.encoders.interface import Step
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.steps.encoded_cache import decode_checked
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.settings import Settings
from mm_assets.store.contract import Contract
from mm_assets.store.formats.tables import read_table
from mm_assets.store.formats.tensors import RowType
from mm_assets.store.formats.tokens import Tokens
from mm_assets.store.store import Store


def reads(inputs: Inputs, chain: Chain) -> dict[str, str]:
    return {"samples": chain.file("samples").sha256}


def outputs(contract: Contract, settings: Settings) -> dict[str, RowType]:
    return {
        "teacher_ids": RowType("I32", (settings.teacher_top_k,)),
        "teacher_logprobs": RowType("F16", (settings.teacher_top_k,)),
        "teacher_other_logprob": RowType("F16"),
    }


def entries(store: Store, chain: Chain) -> list[tuple[bytes, int]]:
    columns = ["content_key", "supervised_tokens"]
    keys, counts = read_table(store, chain.file("samples"), columns).to_pydict().values()
    return list(zip(map(bytes.fromhex, keys), counts, strict=True))


def score(
    worker: Worker, chain: Chain, keys: Set[bytes]
) -> Iterator[tuple[bytes, Mapping[str, np.ndarray]]]:
    inputs = worker.inputs
    teacher = worker.warm("teacher", inputs.model.load_teacher)
    tokens = Tokens(inputs.store.files.fetch(chain.file("tokens")))
    samples = read_table(inputs.store, chain.file("samples"), ["content_key", "row"]).to_pylist()
    indexes = {bytes.fromhex(sample["content_key"]): i for i, sample in enumerate(samples)}
    wanted = {samples[indexes[key]]["row"]: key for key in keys}
    for row in inputs.source.rows(chain.facts, chain.overlay, only=wanted.keys()):
        key = wanted[row.number]
        among_tokens, among_images = tokens.spans(indexes[key])
        images = tokens.record(indexes[key])["preprocessing"]["images"]
        where = f"{chain.shard.path}, row {row.number}"
        yield (
            key,
            teacher.top_k(
                tokens.input_ids[among_tokens].copy(),
                tokens.labels[among_tokens].copy(),
                [
                    decode_checked(
                        row.image_bytes(image["key"]),
                        image["sha256"],
                        inputs.settings.decode,
                        where,
                    )
                    for image in images
                ],
                [tuple(Step(*step) for step in image["steps"]) for image in images],
                [tuple(grid) for grid in tokens.image_grid_thw[among_images].tolist()],
            ),
        )


STAGE = ModelStage(
    name="teacher_topk",
    version=1,
    after="tokenized_rows",
    contract="teacher",
    unit="samples",
    reads=reads,
    outputs=outputs,
    entries=entries,
    compute=score,
)
