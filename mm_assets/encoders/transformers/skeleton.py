"""A model with its real tower, and a language model of one layer that takes no memory."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations import deepspeed

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.weights import FLOAT_TYPES, StoredTensor
from mm_assets.encoders.transformers import parts
from mm_assets.encoders.transformers.features import run_tower
from mm_assets.encoders.transformers.identity import tower_identity
from mm_assets.encoders.transformers.loading import attempting, load_config, load_whole, refusal
from mm_assets.errors import ModelError

_RANK_0_LOADS = "FSDP_CPU_RAM_EFFICIENT_LOADING"


class Skeleton:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._class, self.config = load_config(checkpoint)

    def hollow(self) -> Any:
        """With made-up values for the tower too, so it gives shapes from no weights at all."""
        model = self._empty()
        _make_up([model], torch.float32, "cpu")
        return model.eval().requires_grad_(False)

    def takes(self, tensors: Mapping[str, Any]) -> bool:
        """Whether the tower runs on this output of the processor."""
        try:
            run_tower(self.hollow(), tensors)
        except (RuntimeError, IndexError, ValueError):
            return False
        return True

    def identity(self, in_full: bool) -> dict[str, Any]:
        with attempting(self._checkpoint, "reading its configs"):
            return tower_identity(self.config, in_full)

    def files(self) -> list[str]:
        return self._checkpoint.weight_files("", self.is_of_tower)

    def stored(self) -> dict[str, StoredTensor]:
        """The tower's tensors, under the checkpoint's names."""
        found = self._checkpoint.tensors(self.files())
        return {name: tensor for name, tensor in found.items() if self.is_of_tower(name)}

    def load(self, dtype: torch.dtype, device: str, language: float | None = torch.nan) -> Any:
        """The language model's weights are all `language`, or with None made up.

        They are not a number by default, so that no feature can come from them unnoticed.
        """
        weights = {}
        for name, stored in self.stored().items():
            if stored.dtype not in (*FLOAT_TYPES, "I64", "I32", "BOOL"):
                raise ModelError(
                    f"{name} in {stored.path} is stored as {stored.dtype}. Use a checkpoint whose "
                    "vision tower is bfloat16, float16 or float32."
                )
            # Not mapped, or a later write to the file would change a loaded model.
            with safe_open(stored.path, "pt", backend="pread") as file:
                weights[name] = file.get_tensor(name)
        with attempting(self._checkpoint, "loading its tower"), _unsharded():
            kind, config = _tower_only(self._class), self._cut_config()
            model = load_whole(self._checkpoint, kind, None, config, dtype, state_dict=weights)
        model.to(device)
        for name, part in model.set_aside.items():
            model.set_submodule(name, part)
        _make_up(model.set_aside.values(), dtype, device, language)
        return model.eval().requires_grad_(False)

    def _cut_config(self) -> Any:
        config = copy.deepcopy(self.config)
        text = config.get_text_config(decoder=True)
        if text is config:
            raise refusal(self._checkpoint, "its language model is no part of its own")
        for part in (config, text):
            # Only the tower is read, and it is refused if it is quantised.
            vars(part).pop("quantization_config", None)
        depth, text.num_hidden_layers = text.num_hidden_layers, 1
        for name, value in vars(text).items():
            if name.endswith("layer_types") and isinstance(value, list) and len(value) == depth:
                vars(text)[name] = value[:1]
        if getattr(text, "num_kv_shared_layers", 0):
            text.num_kv_shared_layers = 0
        return config

    def _empty(self) -> Any:
        with attempting(self._checkpoint, "building it"), _unsharded(), torch.device("meta"):
            model = self._class._from_config(self._cut_config(), dtype=torch.float32)
        if model.get_decoder() in (model, model.base_model):
            raise refusal(self._checkpoint, "its language model is no part of its own")
        return model

    @cached_property
    def _names(self) -> Any:
        model = self._empty()
        changes = get_model_conversion_mapping(model)
        renamings = [change for change in changes if isinstance(change, WeightRenaming)]
        converters = [change for change in changes if isinstance(change, WeightConverter)]
        return renamings, converters, model.base_model_prefix, parts.tower_weights(model, "")

    def is_of_tower(self, name: str) -> bool:
        """Checkpoints keep the names of the version that saved them."""
        own = self._names[-1]
        return name in own or rename_source_key(name, *self._names)[0] in own


@contextmanager
def _unsharded() -> Iterator[None]:
    """Under a trainer's ZeRO-3 or FSDP, transformers gives a rank only its part of any model."""
    with ExitStack() as stack:
        if deepspeed.is_deepspeed_zero3_enabled():
            stack.enter_context(patch.object(deepspeed, "_hf_deepspeed_config_weak_ref", None))
        if _RANK_0_LOADS in os.environ:
            stack.enter_context(patch.dict(os.environ, {_RANK_0_LOADS: "false"}))
        yield


def _tower_only(kind: Any) -> Any:
    """A subclass that hides its language model from `from_pretrained`, which would fill it."""

    def __init__(self: Any, config: Any) -> None:
        kind.__init__(self, config)
        self.set_aside, self.all_tied_weights_keys = parts.language_parts(self), {}
        for name in self.set_aside:
            self.set_submodule(name, nn.Identity())

    # transformers looks a model's weight names up by its class's name.
    members = {"__module__": kind.__module__, "tie_weights": lambda *_, **__: None}
    return type(kind.__name__, (kind,), {"__init__": __init__, **members})


def _make_up(
    roots: Iterable[nn.Module], dtype: torch.dtype, device: str, value: float | None = None
) -> None:
    """With every stride 1, a table's rows differ and yet overlap, so it takes next to no memory."""
    generator = torch.Generator().manual_seed(0)
    for module in (module for root in roots for module in root.modules()):
        for tensors in (module._parameters, module._buffers):
            for name, old in list(tensors.items()):
                if old is None:
                    continue
                values = torch.rand(sum(old.shape) + 1, generator=generator) / 50
                values = values if value is None else values.fill_(value)
                kind = dtype if old.is_floating_point() else old.dtype
                new = values.to(device, kind).as_strided(old.shape, (1,) * old.ndim)
                tensors[name] = nn.Parameter(new, False) if tensors is module._parameters else new  # type: ignore[assignment]
