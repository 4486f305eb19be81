"""`mm-assets diff`."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from mm_assets.cli.options import JsonOption, StoreOption, located
from mm_assets.cli.output import say
from mm_assets.wording import counted

if TYPE_CHECKING:
    from mm_assets.lineage.diff import Diff, Difference, Presence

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

    found = diff(located(store), old, new)
    if as_json:
        _print_json(found)
        return
    say(f"{found.old} -> {found.new}", style="bold")
    _print_samples("Added", found.added, lambda one: _presence(one, "was"))
    _print_samples("Removed", found.removed, lambda one: _presence(one, "now"))
    _print_samples("Changed", found.changed, lambda one: " and ".join(one.aspects))
    _print_samples("Moved", found.moved, lambda one: f"{one.old} -> {one.new}")
    say(f"Unchanged: {counted(found.unchanged, 'sample')}")
    _print_differences("Contracts", found.contracts)
    _print_differences("Settings", found.settings)


def _print_json(found: "Diff") -> None:
    """An item at a time, since a list may hold a whole release."""
    for place, (name, value) in enumerate(vars(found).items()):
        print("," if place else "{", f'\n  "{name}": ', sep="", end="")
        if isinstance(value, str | int):
            print(json.dumps(value), end="")
            continue
        print("[", end="")
        for number, item in enumerate(value):
            print("," * bool(number), "\n    ", json.dumps(vars(item), default=str), sep="", end="")
        print("\n  ]" if value else "]", end="")
    print("\n}")


def _presence(sample: "Presence", when: str) -> str:
    return f"{when} rejected as {sample.rejected}" if sample.rejected else sample.split


def _print_samples(title: str, samples: Sequence[Any], said: Callable[[Any], str]) -> None:
    kinds = Counter(map(said, samples)).most_common()
    breakdown = f" ({', '.join(f'{count:,} {what}' for what, count in kinds)})" if kinds else ""
    say(f"{title}: {counted(len(samples), 'sample')}{breakdown}")
    for sample in samples[:_SHOWN]:
        say(f"  {sample.sample_id}  {sample.place}: {said(sample)}")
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
