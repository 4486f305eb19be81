"""The features of each distinct image and clip of a partition."""

from collections.abc import Iterator, Mapping, Set
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from mm_assets.io.digests import digest_json
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.requests import media_jobs
from mm_assets.pipeline.steps.stage import Derivation, ModelStage
from mm_assets.pipeline.worker import Worker
from mm_assets.store.contract import Contract
from mm_assets.store.formats.features import convert, row_type
from mm_assets.store.formats.segments import FeatureKind, Outputs
from mm_assets.store.formats.tensors import RowType, as_bytes
from mm_assets.threads import map_ahead

_MOST_CONVERTERS = 8


def outputs(contract: Contract) -> dict[str, RowType]:
    return _row_types(contract.identity["outputs"])


def is_ragged(contract: Contract) -> bool:
    return bool(contract.identity.get("cut") == "tower")


def derive(contract: Contract) -> Derivation | None:
    """Features in another type than `precision` are made from those in that type."""
    stored, precision = contract.identity["outputs"], contract.identity["precision"]
    other = {n: one for n, one in stored.items() if one["dtype"] not in ("bits", precision)}
    if not other:
        return None
    plain = stored | {name: one | {"dtype": precision} for name, one in other.items()}

    def converted(entry: Outputs) -> Outputs:
        new = {n: convert(entry[n], precision, o["dtype"], o["shape"][0]) for n, o in other.items()}
        return {**entry, **new}

    fingerprint = digest_json(contract.identity | {"outputs": plain})
    return Derivation(FeatureKind(fingerprint, _row_types(plain)), converted)


def _row_types(described: Mapping[str, Any]) -> dict[str, RowType]:
    return {name: row_type(one["dtype"], one["shape"]) for name, one in described.items()}


def encode(
    worker: Worker, partition: PartitionState, keys: Set[bytes]
) -> Iterator[tuple[bytes, Mapping[str, np.ndarray]]]:
    from mm_assets.encoders.running.batching import Encoded, encode_images

    inputs = worker.inputs
    encoder = worker.warm("encoder", partial(inputs.model.family.load_encoder, clips=True))
    derivation = STAGE.derivation(inputs)

    def converted(entry: Encoded) -> Encoded:
        assert derivation
        stored = derivation.convert({name: as_bytes(one) for name, one in entry[1].items()})
        return entry[0], {name: np.frombuffer(one, np.uint8) for name, one in stored.items()}

    with closing(media_jobs(worker, partition, keys)) as jobs:
        encoded = encode_images(
            encoder,
            jobs,
            device=worker.device,
            max_patches=inputs.settings.max_vision_patch_tokens,
            threads=worker.threads,
            precision=inputs.settings.precision,
            smaller_images=inputs.model.family.geometry.smaller_images(),
        )
        with closing(encoded):
            # One core converts to int8 more slowly than a GPU encodes.
            threads = min(worker.threads, _MOST_CONVERTERS)
            yield from map_ahead(converted, encoded, threads, threads) if derivation else encoded


STAGE = ModelStage(
    name="encoded_cache",
    version=2,
    after="tokenized_rows",
    contract="encoder",
    unit="images",
    takes=("requests",),
    outputs=outputs,
    key_column="key",
    rows_column="positions",
    uses_column="feature_keys",
    compute=encode,
    ragged=is_ragged,
    derive=derive,
)
