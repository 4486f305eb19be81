"""The receipt that says that a model gets from these contracts' cache what it gets from pixels."""

import time
from importlib.metadata import version

from mm_assets.pipeline.authorship import maker
from mm_assets.pipeline.inputs import Inputs
from mm_assets.store.receipts import Receipt, Work

NAME = "proof"
CONTRACTS = ("tokenizer", "encoder")


def proof_work(inputs: Inputs) -> Work:
    contracts = {kind: inputs.contract(kind).fingerprint for kind in CONTRACTS}
    return Work(stage=NAME, version=1, inputs=contracts | {"transformers": version("transformers")})


def record_proof(inputs: Inputs, run_id: str) -> Receipt:
    """Raises `ModelError` if the proof fails. It runs on the CPU."""
    started, work = time.monotonic(), proof_work(inputs)
    if receipt := inputs.store.done(work):
        return receipt
    summary = inputs.model.proof()
    made = maker(run_id, time.monotonic() - started)
    return inputs.store.commit(Receipt(work=work, outputs={}, summary=summary, maker=made))
