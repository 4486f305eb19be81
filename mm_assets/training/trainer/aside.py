"""Keeps a tower's weights in the host's memory, and leaves empty ones in the model.

The model still saves and loads whole, and a part that is run after all fetches its weights for
that call.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from mm_assets.encoders.transformers import parts

_MARK = "_aside"


def set_aside(model: Any, cut: str) -> None:
    if any(_MARK in vars(module) for module in model.modules()):
        return
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    unused = {
        id(weight)
        for weight in parts.tower_weights(model, cut).values()
        # Quantised and sharded weights are of other types, and are left to their owners.
        if type(weight) is nn.Parameter and uses[id(weight)] == 1 and not weight.is_meta
    }
    # With the cut, what lies around the blocks still runs.
    for root in parts.tower_blocks(model) if cut == "tower" else [model]:
        for module in _wholly(root, unused):
            vars(module)[_MARK] = _Aside(module)


def bring_back(model: nn.Module) -> None:
    for module in model.modules():
        if aside := vars(module).pop(_MARK, None):
            aside.end()


def _wholly(module: nn.Module, unused: set[int]) -> Iterator[nn.Module]:
    weights = set(map(id, module.parameters()))
    if weights and weights <= unused and not isinstance(module, nn.ModuleList | nn.ModuleDict):
        yield module
    elif weights & unused:
        for child in module.children():
            yield from _wholly(child, unused)


class _Aside:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.keep()
        # Hooks, since the `kernels` library replaces a layer's forward whenever the mode changes.
        self._hooks = [
            module.register_forward_pre_hook(_fetch),
            module.register_forward_hook(_empty, always_call=True),
            module.register_state_dict_post_hook(_save),
            module.register_load_state_dict_pre_hook(_fetch),
            module.register_load_state_dict_post_hook(_keep),
        ]

    def keep(self) -> None:
        self.kept = {name: weight.data.cpu() for name, weight in self._module.named_parameters()}
        _empty(self._module)

    def fetch(self) -> None:
        for name, weight in self._module.named_parameters():
            weight.data = self.kept[name].to(weight.data)

    def end(self) -> None:
        self.fetch()
        for hook in self._hooks:
            hook.remove()


def _empty(module: nn.Module, *_: Any) -> None:
    for weight in module.parameters():
        weight.data = weight.new_empty(0)


def _save(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    state.update({prefix + name: kept for name, kept in vars(module)[_MARK].kept.items()})


def _fetch(module: nn.Module, *_: Any) -> None:
    vars(module)[_MARK].fetch()


def _keep(module: nn.Module, *_: Any) -> None:
    vars(module)[_MARK].keep()
