"""`mm-assets diff`."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from mm_assets.cli.options import JsonOption, StoreOption, flags
from mm_assets.cli.output import print_json, say
from mm_assets.wording import counted

if TYPE_CHECKING:
    from mm_assets.lineage.diff import Change, Difference, Move, Presence

_SHOWN = 10
_VALUE_WIDTH = 70


def diff(
    old: Annotated[str, Argument(help="A release id, its start, or `current`.")],
    new: Annotated[str, Argument(help="The same.")] = "current",
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the samples, splits, contracts and settings that differ between two releases."""
    from mm_assets.lineage.diff import diff
    from mm_assets.store.last_build import locate_store

    found = diff(locate_store(flags(store=store)), old, new)
    if as_json:
        print_json(asdict(found))
        return
    say(f"{found.old} -> {found.new}", style="bold")
    _print_samples("Added", [(s, _presence(s, "was")) for s in found.added])
    _print_samples("Removed", [(s, _presence(s, "now")) for s in found.removed])
    _print_samples("Changed", [(s, " and ".join(s.aspects)) for s in found.changed])
    _print_samples("Moved", [(s, f"{s.old} -> {s.new}") for s in found.moved])
    say(f"Unchanged: {counted(found.unchanged, 'sample')}")
    _print_differences("Contracts", found.contracts)
    _print_differences("Settings", found.settings)


def _presence(sample: "Presence", when: str) -> str:
    return f"{when} rejected as {sample.rejected}" if sample.rejected else sample.split


def _print_samples(title: str, samples: Sequence[tuple["Presence | Change | Move", str]]) -> None:
    kinds = Counter(what for _, what in samples).most_common()
    breakdown = f" ({', '.join(f'{count:,} {what}' for what, count in kinds)})" if kinds else ""
    say(f"{title}: {counted(len(samples), 'sample')}{breakdown}")
    for sample, what in samples[:_SHOWN]:
        say(f"  {sample.sample_id}  {sample.shard}, row {sample.row}: {what}")
    if len(samples) > _SHOWN:
        say(f"  and {len(samples) - _SHOWN:,} more, which --json lists")


def _print_differences(title: str, differences: Sequence["Difference"]) -> None:
    say(f"{title}:{'' if differences else ' the same'}")
    for one in differences:
        say(f"  {one.name}: {_value(one.old)} -> {_value(one.new)}")


def _value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    half = _VALUE_WIDTH // 2
    return text if len(text) <= _VALUE_WIDTH else f"{text[:half]}...{text[-half:]}"
