"""The receipt that says that a model gets from these contracts' cache what it gets from pixels."""

import time
from collections.abc import Iterable
from importlib.metadata import version

from mm_assets.io.digests import digest_json
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.run_info import run_info
from mm_assets.store.receipts import Receipt, TaskSpec

NAME = "proof"
CONTRACTS = ("tokenizer", "encoder")


def record_proof(inputs: Inputs, partitions: Iterable[PartitionState], run_id: str) -> Receipt:
    """For the kinds of media that these partitions have. Raises `ModelError` on failure."""
    started, kinds = time.monotonic(), _media_kinds(partitions)
    read = {kind: inputs.contract(kind).fingerprint for kind in CONTRACTS}
    read |= {"transformers": version("transformers"), "media": ",".join(kinds)}
    if "video" in kinds:
        inputs.model.require_scorers(clips=True)
        read["video"] = digest_json(inputs.model.family.video())
    spec = TaskSpec(stage=NAME, version=2, inputs=read)
    if receipt := inputs.store.done(spec):
        return receipt
    if kinds and inputs.model.family.in_transformers:
        inputs.progress.say("Proving that the model gets the same from features as from pixels.")
    summary = inputs.model.proof(kinds)
    made = run_info(run_id, time.monotonic() - started)
    return inputs.store.commit(Receipt(spec=spec, outputs={}, summary=summary, run_info=made))


def _media_kinds(partitions: Iterable[PartitionState]) -> list[str]:
    made = [found.summary for one in partitions if (found := one.receipts.get("tokenized_rows"))]
    return [kind for kind in ("image", "video") if any(s.get(f"distinct_{kind}s") for s in made)]
