"""The receipt that says that a model gets from these contracts' cache what it gets from pixels."""

import time
from importlib.metadata import version

from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.run_info import run_info
from mm_assets.store.receipts import Receipt, TaskSpec

NAME = "proof"
CONTRACTS = ("tokenizer", "encoder")


def proof_spec(inputs: Inputs) -> TaskSpec:
    contracts = {kind: inputs.contract(kind).fingerprint for kind in CONTRACTS}
    return TaskSpec(
        stage=NAME, version=2, inputs=contracts | {"transformers": version("transformers")}
    )


def record_proof(inputs: Inputs, run_id: str) -> Receipt:
    """Raises `ModelError` if the proof fails. It runs on the CPU."""
    started, spec = time.monotonic(), proof_spec(inputs)
    if receipt := inputs.store.done(spec):
        return receipt
    summary = inputs.model.proof()
    made = run_info(run_id, time.monotonic() - started)
    return inputs.store.commit(Receipt(spec=spec, outputs={}, summary=summary, run_info=made))
