"""Makes a model's forward take cached features where it takes pixels.

That happens inside the call, so a live projector runs under the trainer's wrappers, DPO's reference
uses its own projector, and a trainer's own loss needs no change.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mm_assets.conversation import IGNORED
from mm_assets.encoders.forward.arguments import without_adapters
from mm_assets.encoders.forward.packing import packed_arguments
from mm_assets.encoders.transformers.projector import on_input
from mm_assets.reader.extras import TensorWithExtras
from mm_assets.training.inputs import model_inputs
from mm_assets.training.trainer import sharding

PIXELS = "pixel_values"
"""Under this name a model that was not prepared fails on them. It would swallow any other."""


@dataclass(frozen=True)
class CachedFeatures:
    batch: dict[str, Any]
    """What `model_inputs` needs besides ids and mask."""
    codes: TensorWithExtras
    packed: bool = False
    labels: Tensor | None = None
    """If given, the logits are (1, labels, vocabulary): those that predict one."""

    def to(self, device: Any, non_blocking: bool = False) -> CachedFeatures:
        return replace(
            self, codes=self.codes.map(lambda x: x.to(device, non_blocking=non_blocking))
        )

    def pin_memory(self) -> CachedFeatures:
        return replace(self, codes=self.codes.map(Tensor.pin_memory))


def accept_features(model: nn.Module, autocast: torch.dtype | None, in_step: bool) -> None:
    """`in_step` has every rank run the projector equally often, as a sharded one needs."""
    if "_feeder" not in vars(model):
        feeder = vars(model)["_feeder"] = _Feeder()
        model.register_forward_pre_hook(feeder.before, with_kwargs=True)
        model.register_forward_hook(feeder.after, always_call=True)
    vars(model)["_feeder"].autocast, vars(model)["_feeder"].in_step = autocast, in_step


class _Feeder:
    def __init__(self) -> None:
        self.autocast: torch.dtype | None = None
        self.in_step = False
        self._hooks: list[Any] = []
        self._scored: Tensor | None = None

    def before(self, outer: nn.Module, arguments: tuple, named: dict[str, Any]) -> Any:
        features = named.get(PIXELS)
        if not isinstance(features, CachedFeatures):
            return None
        model, named = without_adapters(outer), {n: v for n, v in named.items() if n != PIXELS}
        text = {name: named[name] for name in ("input_ids", "attention_mask")}
        with torch.autocast(model.device.type, self.autocast, self.autocast is not None):
            if self.in_step:
                sharding.hold_loose_weights(outer, model)
                self._hooks += sharding.keep_step(model, features.batch)
            named |= model_inputs(model, features.batch | text, features.codes)
        real = named["attention_mask"].bool()
        if features.packed:
            named = packed_arguments(model, named)
        # TRL's forward applies the head's weight itself, and on a CPU to every position.
        fused = named.get("fused_lm_head")
        labels = named["labels"] if fused else features.labels
        scored = None if labels is None else labels[:, 1:].to(real.device) != IGNORED
        arrange = _arranger(real, scored, features.packed)
        if fused:
            sharding.gather_head(model)
            self._scored, named["shift_labels"] = scored, named["labels"][:, 1:][scored][None]
            hook = model.base_model.register_forward_hook(
                lambda _, __, out: replace(out, last_hidden_state=arrange(out.last_hidden_state))
            )
            self._hooks.append(hook)
        elif features.packed or scored is not None:
            self._hooks.append(on_input(model.get_output_embeddings(), arrange))
        return arguments, named

    def after(self, _: nn.Module, __: tuple, output: Any) -> Any:
        hooks, scored, self._hooks, self._scored = self._hooks, self._scored, [], None
        for hook in hooks:
            hook.remove()
        if scored is None or output is None:
            return None
        by_token = {name: value for name, value in output.items() if value.ndim > 1}
        return replace(output, **{name: _spread(value, scored) for name, value in by_token.items()})


def _arranger(real: Tensor, scored: Tensor | None, packed: bool) -> Callable[[Tensor], Tensor]:
    """From the language model's output to the rows that predict a label, or else to padded ones."""
    if scored is None:
        return lambda hidden: _spread(hidden, real)
    wanted = pad(scored, (0, 1))
    wanted = wanted[real][None] if packed else wanted
    return lambda hidden: hidden[wanted.to(hidden.device)][None]


def _spread(row: Tensor, places: Tensor) -> Tensor:
    spread = row.new_zeros((*places.shape, *row.shape[2:]))
    return spread.index_put((places.to(row.device),), row[0])
