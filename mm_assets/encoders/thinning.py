"""Runs a stock tower at the cost of one block of each kind, for a proof of what is around them.

Blocks are of one kind if only their weights differ: they have the same parts and options, and are
called with the same masks, windows and positions. So one of them shows whether that kind lets
pictures see each other. A linear layer takes each position by itself, so a narrower one serves.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from zlib_ng.zlib_ng import crc32

from mm_assets.errors import ModelError

_NUMBER = "layer_idx"
_NARROW = 64
_PLAIN = (bool, int, float, str, type(None))


class Thinning:
    """Towers of one model that are thinned by one of these run the same blocks."""

    def __init__(self) -> None:
        self._firsts: dict[int, int] = {}
        """For each block's number, that of the first block of its kind."""
        self._calls: dict[int, tuple[list[Any], Any]] = {}
        """The form of each running block's latest call, and the objects that it names by `id`."""
        self._checksums: dict[int, list[int]] = {}
        """Of each block's weights, in the first tower."""

    @contextmanager
    def of(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """Meanwhile the tower raises `ModelError` where a block that it leaves out might matter."""
        self._calls.clear()
        with ExitStack() as stack:
            for number, block in enumerate(blocks):
                weights = block.state_dict().values()
                # A sum is finite only if all of its terms are.
                if not all(one.sum().isfinite() for one in weights):
                    raise ModelError(f"Block {number} has weights that are not finite.")
                own = [crc32(_bytes(one)) for one in weights]
                if own != self._checksums.setdefault(number, own):
                    raise ModelError(f"Block {number} has other weights in each tower.")
                call = partial(self._call, number, list(_make(block)), block.forward)
                stack.enter_context(patch.object(block, "forward", call))
                for part in filter(_is_wide, block.modules()):
                    stack.enter_context(patch.object(part, "forward", partial(_narrowed, part)))
            yield

    def counts(self) -> list[int]:
        """How many blocks ran, and out of how many."""
        return [len(set(self._firsts.values())), len(self._firsts)]

    def _call(
        self, number: int, make: list[Any], run: Callable[..., Any], /, *given: Any, **named: Any
    ) -> Any:
        hidden = given[0] if given else named.get("hidden_states")
        if not isinstance(hidden, Tensor):
            self._firsts[number] = number
            return run(*given, **named)
        others = given[1:], {name: one for name, one in named.items() if one is not hidden}
        form = [make, hidden.shape, *_leaves(others)]
        alike = [first for first, (known, _) in self._calls.items() if known == form]
        first = self._firsts.setdefault(number, min(alike, default=number))
        if first == number:
            output = run(*given, **named)
            if isinstance(output, Tensor) and output.shape == hidden.shape:
                self._calls[number] = form, others
            return output
        if first not in alike:
            raise ModelError(f"Block {number} is not always called as block {first} is.")
        # Unlike its input, so that features from the wrong depth are wrong.
        return hidden.roll(1, -1)


def _bytes(weight: Tensor) -> memoryview:
    return weight.contiguous().view(-1).view(torch.uint8).numpy().data


def _is_wide(part: nn.Module) -> bool:
    return type(part) is nn.Linear and part.in_features > _NARROW and not part.in_features % _NARROW


def _narrowed(layer: Any, rows: Tensor) -> Tensor:
    """Columns are added up in groups, so that each of them still counts."""
    folded = rows.unflatten(-1, (-1, _NARROW)).sum(-2)
    return nn.functional.linear(folded, layer.weight[:, :_NARROW], layer.bias)


def _make(block: nn.Module) -> Iterator[Any]:
    """All that a block is, but for its weights' values, and its number where that goes unread."""
    for name, part in block.named_modules():
        options = {n: one for n, one in vars(part).items() if not n.startswith("_")}
        if _NUMBER not in inspect.unwrap(type(part).forward).__code__.co_names:
            options.pop(_NUMBER, None)
        yield name, type(part), [weight.shape for weight in part.parameters(recurse=False)]
        yield from _leaves(options)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, partial):
        yield from _leaves((value.func, value.args, value.keywords))
    elif isinstance(value, Mapping | list | tuple):
        for one in value.items() if isinstance(value, Mapping) else value:
            yield from _leaves(one)
    else:
        yield value if isinstance(value, _PLAIN) else (id(value),)
