"""What `cache[i]` gives: a dict that is copied out of the store when a program first reads it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from mm_assets.reader.stored import StoredSample

Item = Mapping[str, Any]
"""A `Sample`, or any mapping that a program has made of one."""


def _once_loaded(method: Any) -> Any:
    return lambda *given: method(*(one.loaded() if type(one) is Sample else one for one in given))


class Sample(dict[str, Any]):
    """Each value that is dear to make is a `StoredSample`, until one of those values is read.

    `collate` does not read them: it looks at the stored bytes, so a loader parses no record and
    copies each byte once. A copy or a pickle of a sample is a plain dict.
    """

    # dict's own would give out what stands in for a value.
    items, values, popitem = map(_once_loaded, (dict.items, dict.values, dict.popitem))
    pop, setdefault, __repr__ = map(_once_loaded, (dict.pop, dict.setdefault, dict.__repr__))
    __eq__, __ne__ = map(_once_loaded, (dict.__eq__, dict.__ne__))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def __getitem__(self, name: str) -> Any:
        value = dict.__getitem__(self, name)
        return dict.__getitem__(self.loaded(), name) if type(value) is StoredSample else value

    def __iter__(self) -> Iterator[str]:
        # With dict's own, `{**sample}` and `sample | other` would go around `__getitem__`.
        return dict.__iter__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def loaded(self) -> "Sample":
        """Itself, with tensors of its own. It then keeps no file of the store mapped."""
        values = None
        for name, value in dict.items(self):
            if type(value) is StoredSample:
                values = values or value.load()
                self[name] = values[name]
        return self


def unread(item: Item, name: str) -> StoredSample | None:
    """Where that value lies, unless the program has had the value and may have changed it."""
    value = dict.get(item, name) if type(item) is Sample else None
    return value if type(value) is StoredSample else None


def peek(item: Item, name: str) -> Any:
    """A value for reading only, with an array for a tensor. It leaves a sample unread."""
    value = dict.__getitem__(item, name) if type(item) is Sample else item[name]
    if type(value) is StoredSample:
        return value.arrays[name] if name in value.arrays else value.record()[name]
    return value.numpy() if isinstance(value, torch.Tensor) else value
