"""`cut = "tower"`: stores what enters the projector, and later runs the live projector on it.

Much happens around a projector: pixels are shuffled, windows are put back in order, line breaks are
added. So the model's own code runs, on blank pixels of the right shape and with the tower's blocks
skipped, and the stored rows take the place of what reaches the projector.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mm_assets.encoders.transformers import parts
from mm_assets.encoders.transformers.features import as_rows, placed, run_tower
from mm_assets.errors import ModelError


class Recorder:
    """Keeps what each thread passes to the projectors of a model that is ours alone."""

    def __init__(self, model: Any, modules: Mapping[str, str]) -> None:
        """`modules` maps an output's name to its projector's."""
        self._local = threading.local()
        for output, name in modules.items():
            on_input(model.get_submodule(name), self._keeper(output))

    def record(self, run: Callable[[], Any]) -> dict[str, Tensor]:
        seen: dict[str, list[Tensor]] = defaultdict(list)
        self._local.seen = seen
        run()
        return {output: torch.cat(rows) for output, rows in seen.items()}

    def _keeper(self, output: str) -> Callable[[Tensor], Tensor]:
        def keep(tensor: Tensor) -> Tensor:
            self._local.seen[output].append(tensor.reshape(-1, tensor.shape[-1]).clone())
            return tensor

        return keep


def project(
    model: Any,
    modules: Mapping[str, str],
    stored: Mapping[str, Tensor] | None,
    pictures: Sequence[Mapping[str, Any]],
) -> dict[str, Tensor]:
    """The projector's rows, with their gradients. A picture has its `inputs` and `positions`.

    With nothing `stored`, the projector runs on zeros.
    """
    used = dict.fromkeys(modules, 0)

    def swap(output: str) -> Callable[[Tensor], Tensor]:
        def take(blank: Tensor) -> Tensor:
            if stored is None:
                return torch.zeros_like(blank)
            start, used[output] = used[output], used[output] + blank.shape[:-1].numel()
            if used[output] > len(stored[output]):
                raise _misfit()
            return stored[output][start : used[output]].to(blank).reshape(blank.shape)

        return take

    blocks = parts.tower_blocks(model)
    weight = next(weight for weight in blocks[0].parameters() if weight.is_floating_point())
    projected = []
    with ExitStack() as stack:
        stack.enter_context(skipping(blocks))
        for output, name in modules.items():
            stack.enter_context(on_input(model.get_submodule(name), swap(output)))
        for picture in pictures:
            blanks = {name: _blank(**one) for name, one in picture["inputs"].items()}
            rows = as_rows(run_tower(model, placed(blanks, weight.device, weight.dtype)))
            projected.append({name: some[: picture["positions"]] for name, some in rows.items()})
    if stored is not None and any(used[output] != len(stored[output]) for output in modules):
        raise _misfit()
    return {name: torch.cat([one[name] for one in projected]) for name in projected[0]}


@contextmanager
def skipping(blocks: Sequence[nn.Module]) -> Iterator[None]:
    def skip(*arguments: Any, **named: Any) -> Any:
        return arguments[0] if arguments else named["hidden_states"]

    # Accelerate, too, puts its own forward on a module.
    before = [vars(block).get("forward") for block in blocks]
    try:
        for block in blocks:
            vars(block)["forward"] = skip
        yield
    finally:
        for block, forward in zip(blocks, before, strict=True):
            vars(block).pop("forward", None)
            if forward:
                vars(block)["forward"] = forward


def on_input(module: nn.Module, change: Callable[[Tensor], Tensor]) -> Any:
    """Passes the first argument of each call through `change`, until the handle is removed."""

    def hook(_: nn.Module, arguments: tuple, named: dict[str, Any]) -> Any:
        if arguments:
            return (change(arguments[0]), *arguments[1:]), named
        first = next(iter(named))
        return arguments, {**named, first: change(named[first])}

    return module.register_forward_pre_hook(hook, with_kwargs=True)


def _blank(dtype: str, values: Any = None, shape: Sequence[int] = ()) -> Tensor:
    kind = getattr(torch, dtype)
    # Ones, since a tile of zeros is taken for padding.
    return torch.ones(tuple(shape), dtype=kind) if values is None else torch.tensor(values).to(kind)


def _misfit() -> ModelError:
    return ModelError(
        "The tower's stored output does not fit this model's projector. Use the model that the "
        "cache was built for, and pass the batch and the codes just as collate returned them."
    )
