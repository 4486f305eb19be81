"""What the UI shows of a receipt."""

from typing import Any

import dagster as dg

from mm_assets.store.receipts import Receipt


def receipt_metadata(receipt: Receipt) -> dict[str, Any]:
    shown = {
        name: dg.MetadataValue.json(value) if isinstance(value, dict | list) else value
        for name, value in receipt.summary.items()
    }
    return {**shown, "receipt": receipt.work.key, "made_by_run": receipt.maker.run_id}
