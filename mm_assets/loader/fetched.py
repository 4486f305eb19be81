"""The items of one batch, which are not made unless someone looks at them."""

from collections import UserList
from collections.abc import Callable
from functools import cached_property
from typing import Any

Items = list[dict[str, Any]]


class Fetched(UserList[dict[str, Any]]):
    """Parsing an item's text and making its tensors is half the cost of a batch.

    `collate` needs neither, so it reads `arrays` instead. To all other code this is a list.
    """

    def __init__(
        self, items: Items | Callable[[], Items], arrays: Callable[[], Items] | None = None
    ) -> None:
        self._items, self._arrays = items, arrays

    @cached_property
    def data(self) -> Items:  # type: ignore[override]
        return self._items() if callable(self._items) else self._items

    def for_collate(self) -> Items:
        # Items that were handed out may have been edited since.
        return self.data if self._arrays is None or "data" in vars(self) else self._arrays()

    def copy(self) -> "Fetched":
        return Fetched(list(self.data))

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)
