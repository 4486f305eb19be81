"""Keeps held-out samples out of batches, where a cache was opened without a split."""

from collections.abc import Mapping
from typing import Any

from mm_assets.errors import SettingsError


class UnaskedSplit(str):
    """The `split` of such a sample. It equals the plain name, and survives `{**item}`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def no_split(finding: str) -> SettingsError:
    return SettingsError(
        f"The cache was opened without a split, and {finding} held out for validation or testing. "
        'Give open_cache split="train", or split="all" to load the held-out samples too.'
    )


def refuse_held_out(item: Mapping[str, Any]) -> None:
    """A dataset of the user's may stand between a loader and a cache, and hide each of them."""
    if type(item.get("split")) is UnaskedSplit:
        raise no_split(f"sample {item['sample_id']} is")
