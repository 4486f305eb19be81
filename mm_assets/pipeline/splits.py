"""Places the units of one config in splits."""

from collections import Counter
from collections.abc import Collection, Mapping

from mm_assets.settings import Settings

SPLIT_SETTINGS = (
    "split_unit",
    "test_fraction",
    "min_test_groups",
    "max_test_groups",
    "validation_fraction",
    "min_validation_groups",
    "max_validation_groups",
)


def place(units: Collection[str], placed: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """A unit in `placed` stays. New ones fill what `test`, then `validation`, are short of."""
    result = {unit: placed[unit] for unit in units if unit in placed}
    held = Counter(result.values())
    # A unit is a hex digest that starts with its score, so this is score order.
    new = sorted(unit for unit in units if unit not in placed)
    spare = max(0, len(new) - (held["train"] == 0))
    taken = 0
    for split in ("test", "validation"):
        count = min(max(0, _target(split, len(units), settings) - held[split]), spare - taken)
        result.update(dict.fromkeys(new[taken : taken + count], split))
        taken += count
    result.update(dict.fromkeys(new[taken:], "train"))
    return result


def _target(split: str, units: int, settings: Settings) -> int:
    fraction, least, most = settings.pick(
        f"{split}_fraction", f"min_{split}_groups", f"max_{split}_groups"
    ).values()
    return min(max(round(units * fraction), least), most) if fraction else 0
