"""The codes of each distinct image of a shard."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence, Set
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mm_assets.encoders.interface import Step
from mm_assets.errors import CHANGED, ShardError
from mm_assets.io.digests import digest_bytes
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.settings import Settings
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.store.contract import Contract
from mm_assets.store.formats.tables import read_table, stream_rows
from mm_assets.store.formats.tensors import RowType
from mm_assets.store.store import Store

if TYPE_CHECKING:
    from PIL import Image

    from mm_assets.encoders.running.batching import ImageJob


def reads(inputs: Inputs, chain: Chain) -> dict[str, str]:
    return {"images": chain.file("images").sha256}


def outputs(contract: Contract, settings: Settings) -> dict[str, RowType]:
    return {name: row_type(**output) for name, output in contract.identity["outputs"].items()}


def row_type(dtype: str, shape: Sequence[int]) -> RowType:
    if dtype == "bits":
        return RowType("U8", (math.prod(shape) // 8,))
    return RowType({"bfloat16": "BF16", "float32": "F32"}[dtype], tuple(shape))


def entries(store: Store, chain: Chain) -> list[tuple[bytes, int]]:
    images = read_table(store, chain.file("images"), ["key", "positions"]).to_pydict()
    return list(zip(map(bytes.fromhex, images["key"]), images["positions"], strict=True))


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
    for row in inputs.source.rows(chain.facts, chain.overlay, only=first_uses.keys()):
        for column, image in first_uses[row.number]:
            where = f"{chain.shard.path}, row {row.number}, {column}"
            data = row.image_bytes(column)
            yield ImageJob(
                key=bytes.fromhex(image["key"]),
                load=partial(decode_checked, data, image["sha256"], inputs.settings.decode, where),
                steps=tuple(Step(**step) for step in image["steps"]),
                grid=tuple(image["grid"]),
                positions=image["positions"],
            )


def decode_checked(data: bytes | None, sha256: str, mode: str, where: str) -> "Image.Image":
    """Codes outlive a failed build, so each picture is checked before it can be filed by key."""
    if data is None or digest_bytes(data) != sha256:
        raise ShardError(f"{where} {CHANGED}.")
    return decode_image(data, mode)


STAGE = ModelStage(
    name="encoded_cache",
    version=1,
    after="tokenized_rows",
    contract="encoder",
    unit="images",
    reads=reads,
    outputs=outputs,
    entries=entries,
    compute=encode,
)
