"""The features of each distinct image of a partition."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence, Set
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mm_assets.encoders.interface import Step
from mm_assets.errors import ShardChanged
from mm_assets.io.digests import digest_bytes
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.sources.pictures.decoding import decode_image, header_size
from mm_assets.store.contract import Contract
from mm_assets.store.formats.tables import stream_rows
from mm_assets.store.formats.tensors import RowType

if TYPE_CHECKING:
    from mm_assets.encoders.running.batching import ImageJob


def outputs(contract: Contract) -> dict[str, RowType]:
    return {name: row_type(**output) for name, output in contract.identity["outputs"].items()}


def row_type(dtype: str, shape: Sequence[int]) -> RowType:
    if dtype == "bits":
        return RowType("U8", (math.prod(shape) // 8,))
    return RowType({"bfloat16": "BF16", "float32": "F32"}[dtype], tuple(shape))


def encode(
    worker: Worker, chain: Chain, keys: Set[bytes]
) -> Iterator[tuple[bytes, Mapping[str, np.ndarray]]]:
    from mm_assets.encoders.running.batching import encode_images

    encoder = worker.warm("encoder", worker.inputs.model.family.load_encoder)
    with closing(_jobs(worker.inputs, chain, keys)) as jobs:
        yield from encode_images(
            encoder,
            jobs,
            device=worker.device,
            max_patches=worker.inputs.settings.max_vision_patch_tokens,
            threads=worker.threads,
        )


def _jobs(inputs: Inputs, chain: Chain, keys: Set[bytes]) -> "Generator[ImageJob]":
    from mm_assets.encoders.running.batching import ImageJob

    wanted = {
        image["key"]: image
        for image in stream_rows(inputs.store, chain.file("images"))
        if bytes.fromhex(image["key"]) in keys
    }
    first_uses: dict[int, list[tuple[str, dict[str, Any]]]] = defaultdict(list)
    columns = ["row", "image_columns", "image_keys"]
    for sample in stream_rows(inputs.store, chain.file("samples"), columns):
        for column, key in zip(sample["image_columns"], sample["image_keys"], strict=True):
            if key in wanted:
                first_uses[sample["row"]].append((column, wanted.pop(key)))
    for row in chain.rows(inputs.source, first_uses.keys()):
        for column, image in first_uses[row.number]:
            where = f"{chain.shard.path}, row {row.number}, {column}"
            data = checked(row.image_bytes(column), image["sha256"], where)
            yield ImageJob(
                key=bytes.fromhex(image["key"]),
                load=partial(decode_image, data, inputs.settings.decode),
                steps=tuple(Step(**step) for step in image["steps"]),
                grid=tuple(image["grid"]),
                positions=image["positions"],
                size=header_size(data),
                place=where,
            )


def checked(data: bytes | None, sha256: str, where: str) -> bytes:
    """Features outlive a failed build, so each picture is checked before it is filed by key."""
    if data is None or digest_bytes(data) != sha256:
        raise ShardChanged(where)
    return data


STAGE = ModelStage(
    name="encoded_cache",
    version=1,
    after="tokenized_rows",
    contract="encoder",
    unit="images",
    takes=("images",),
    outputs=outputs,
    key_column="key",
    rows_column="positions",
    compute=encode,
)
