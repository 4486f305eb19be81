"""A teacher's top-k distribution at each supervised position of a partition's samples."""

from collections.abc import Iterator, Mapping, Set

import numpy as np

from mm_assets.encoders.interface import Step
from mm_assets.errors import working_on
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Chain
from mm_assets.pipeline.steps.encoded_cache import checked
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.store.contract import Contract
from mm_assets.store.formats.packs import PackKind
from mm_assets.store.formats.tables import read_table
from mm_assets.store.formats.tensors import RowType
from mm_assets.store.formats.tokens import Tokens


def kinds(contract: Contract) -> list[PackKind]:
    outputs = {
        "teacher_ids": RowType("I32", (contract.identity["k"],)),
        "teacher_logprobs": RowType("F16", (contract.identity["k"],)),
        "teacher_other_logprob": RowType("F16"),
    }
    return [PackKind(contract.fingerprint, *output) for output in outputs.items()]


def score(
    worker: Worker, chain: Chain, keys: Set[bytes]
) -> Iterator[tuple[bytes, Mapping[str, np.ndarray]]]:
    inputs = worker.inputs
    teacher = worker.warm("teacher", inputs.model.load_teacher)
    tokens = Tokens(
        inputs.store.files.fetch(chain.file("tokens")), inputs.contract("tokenizer").identity
    )
    samples = read_table(inputs.store, chain.file("samples"), ["content_key", "row"]).to_pylist()
    indexes = {bytes.fromhex(sample["content_key"]): i for i, sample in enumerate(samples)}
    wanted = {samples[indexes[key]]["row"]: key for key in keys}
    for row in chain.rows(inputs.source, wanted.keys()):
        key = wanted[row.number]
        among_tokens, among_images = tokens.spans(indexes[key])
        images = tokens.record(indexes[key])["preprocessing"]["images"]
        where = f"{chain.shard.path}, row {row.number}"
        with working_on(where):
            found = (checked(row.image_bytes(one["key"]), one["sha256"], where) for one in images)
            scores = teacher.top_k(
                tokens.input_ids[among_tokens].copy(),
                tokens.labels[among_tokens].copy(),
                [decode_image(data, inputs.settings.decode) for data in found],
                [tuple(Step(*step) for step in image["steps"]) for image in images],
                [tuple(grid) for grid in tokens.image_grid_thw[among_images].tolist()],
            )
        yield key, scores


STAGE = ModelStage(
    name="teacher_topk",
    version=1,
    after="tokenized_rows",
    contract="teacher",
    unit="samples",
    takes=("samples",),
    kinds=kinds,
    key_column="content_key",
    rows_column="supervised_tokens",
    compute=score,
)
