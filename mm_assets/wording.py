"""Counts and lists, as every message gives them."""

from collections.abc import Sequence

_NAMED = 3


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def printable(text: str) -> str:
    """Text that can be written as UTF-8, even if it holds half a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()
