"""What an audit must allow for in a store of format 1 or 2."""

from collections.abc import Mapping, Sequence
from typing import Any

from mm_assets.store.formats.segments import References, open_segment
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store
from mm_assets.store.upgrade.packs import open_pack


def own_index(store: Store, segment: FileRef) -> References | None:
    """A release of any format may refer to an old pack."""
    return open_segment(store, segment) or open_pack(store, segment)


def as_made_today(receipt: Receipt) -> Receipt:
    """With its outputs under the names by which today's stages ask for them."""
    outputs = {"requests" if n == "images" else n: file for n, file in receipt.outputs.items()}
    return receipt.model_copy(update={"outputs": outputs})


def prompt_columns(written_in: int, unit: str, prompts: Sequence[str]) -> Sequence[str]:
    """Format 1 has no prompts, and so no split that a name gave. Its units stand in for them."""
    return [unit] * len(prompts) if written_in == 1 else prompts


def as_kept(made: Mapping[str, Any], stored: Mapping[str, Any], written_in: int) -> dict[str, Any]:
    """A row or a record that was made today, without what its format did not keep."""
    # Both were spelt otherwise. The sample's record has the messages too, and they are compared.
    lacking = {"conversation", "fields_id"} if written_in < 3 else set()
    lacking |= {"metadata"} if written_in == 1 else set()
    if written_in == 1 and not stored.get("pixels_sha256"):  # As of a generated picture.
        lacking.add("pixels_sha256")
    return {name: value for name, value in made.items() if name in stored and name not in lacking}
