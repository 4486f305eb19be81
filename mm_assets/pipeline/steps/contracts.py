"""`tokenizer_contract`, `encoder_contract` and the teacher's: each a record with a receipt."""

import time

from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.run_info import run_info
from mm_assets.store.contract import Contract
from mm_assets.store.receipts import Receipt, TaskSpec
from mm_assets.store.records import seal
from mm_assets.store.releases import ContractFile


def contract_spec(contract: Contract) -> TaskSpec:
    inputs: dict[str, str] = {contract.kind: contract.fingerprint}
    return TaskSpec(stage=f"{contract.kind}_contract", version=1, inputs=inputs)


def record_contract(inputs: Inputs, kind: str, run_id: str) -> Receipt:
    started, store = time.monotonic(), inputs.store
    contract = inputs.contract(kind)
    spec = contract_spec(contract)
    if receipt := store.done(spec):
        return receipt
    with store.temporary() as temporary:
        temporary.write_bytes(seal(ContractFile(kind=kind, identity=contract.identity)))
        outputs = {"contract": store.keep(spec.stage, temporary, ".json")}
    made = run_info(run_id, time.monotonic() - started)
    return store.commit(
        Receipt(spec=spec, outputs=outputs, summary=contract.details, run_info=made)
    )
