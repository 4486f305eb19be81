"""`tokenizer_contract`, `encoder_contract` and the teacher's: each a record with a receipt."""

import time

from mm_assets.pipeline.authorship import maker
from mm_assets.pipeline.inputs import Inputs
from mm_assets.store.contract import Contract
from mm_assets.store.receipts import Receipt, Work
from mm_assets.store.records import seal
from mm_assets.store.releases import ContractFile


def contract_work(contract: Contract) -> Work:
    inputs: dict[str, str] = {contract.kind: contract.fingerprint}
    return Work(stage=f"{contract.kind}_contract", version=1, inputs=inputs)


def record_contract(inputs: Inputs, kind: str, run_id: str) -> Receipt:
    started, store = time.monotonic(), inputs.store
    contract = inputs.contract(kind)
    work = contract_work(contract)
    if receipt := store.done(work):
        return receipt
    with store.temporary() as temporary:
        temporary.write_bytes(seal(ContractFile(kind=kind, identity=contract.identity)))
        outputs = {"contract": store.keep(work.stage, temporary, ".json")}
    made = maker(run_id, time.monotonic() - started)
    return store.commit(Receipt(work=work, outputs=outputs, summary=contract.details, maker=made))
