"""The weights of a loaded model's tower, whatever adapters or quantisation have made of them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mm_assets.checkpoints.weights import FLOAT_TYPES, digest_live_weights
from mm_assets.encoders.forward.arguments import is_sharded
from mm_assets.encoders.transformers import parts
from mm_assets.store.contract import Contract
from mm_assets.store.upgrade.contracts import WEIGHT_PREFIXES

_REQUANTISED_ERROR = 0.005
"""Quantising the same weights twice gives the same values, but for a rare tie."""


class LiveTower:
    def __init__(self, model: Any, encoder: Contract) -> None:
        self._encoder = encoder
        self.weights: dict[str, Tensor] = {}
        """Under the names that the contract's digest has. Sharded ones are not here."""
        self.adapted: list[str] = []
        """The layers that an adapter may change."""
        self.is_plain = False
        """Whether `weights` has them all, in types that a digest can decide on."""
        if is_sharded(model):  # Reading those would wait for the other ranks.
            return
        cut = encoder.identity.get("cut")
        state = parts.tower_weights(model, cut or "projector")
        prefix = "" if cut else WEIGHT_PREFIXES[encoder.identity["family"]]
        for name, layer in model.named_modules():
            if f"{name}.base_layer.weight" not in state:
                continue
            own = {key: state.pop(key) for key in list(state) if key.startswith(f"{name}.")}
            state |= {k.replace(".base_layer", ""): own[k] for k in own if ".base_layer." in k}
            if not is_untrained(layer, model.peft_config):
                self.adapted.append(name)
        found = {n.removeprefix(prefix): one for n, one in state.items() if not _is_index(one)}
        self.weights = {n: one for n, one in found.items() if _is_4bit(one) or _is_ordinary(one)}
        self.is_plain = not getattr(model, "is_quantized", False) and all(
            name in self.weights and not _is_4bit(one) and "modules_to_save" not in name
            for name, one in found.items()
        )

    def has_digest(self) -> bool | None:
        """Whether these are the contract's weights, or None if its digests cannot tell."""
        weights, details = self.weights, self._encoder.details
        if not weights or any(map(_is_4bit, weights.values())):
            return None
        types = {one.dtype for one in weights.values()}
        stored, *others = details["weight_dtypes"]
        stored_type = getattr(torch, FLOAT_TYPES[stored])
        lossless = not others and types <= {stored_type, torch.float32}
        exact = lossless and self._fits(stored_type)
        if exact and digest_live_weights(weights, stored) == self._encoder.identity["weights"]:
            return True
        # Where loading lost nothing, a change too small for bfloat16 must still be seen.
        rounded = types <= {torch.bfloat16, torch.float32}
        rounded = rounded and (not lossless or self._fits(torch.bfloat16))
        if rounded and digest_live_weights(weights, "BF16") == details["weights_as_bfloat16"]:
            return True
        return False if self.is_plain and (lossless or rounded) else None

    def covers(self, saved: Mapping[str, Tensor]) -> bool:
        return saved.keys() <= self.weights.keys()

    def came_from(self, saved: Mapping[str, Tensor]) -> bool:
        """Whether each weight that can be read is the saved one, rounded or quantised."""
        shared = saved.keys() & self.weights.keys()
        return all(_came_from(self.weights[name], saved[name]) for name in shared)

    def _fits(self, dtype: torch.dtype) -> bool:
        return all(torch.equal(one.to(dtype).to(one.dtype), one) for one in self.weights.values())


def is_untrained(layer: Any, adapters: Any) -> bool:
    """Of one of PEFT's layers."""
    own = {name for part in layer.adapter_layer_names for name in getattr(layer, part)}
    return hasattr(layer, "get_delta_weight") and not any(
        layer.get_delta_weight(name).any() for name in adapters if name in own
    )


def _is_4bit(weight: Any) -> bool:
    return getattr(weight, "quant_state", None) is not None


def _is_ordinary(weight: Tensor) -> bool:
    plain = type(weight) in (nn.Parameter, Tensor) and not weight.is_meta
    return plain and weight.is_floating_point() and weight.itemsize > 1 and weight.numel() > 0


def _is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32, torch.bool)


def _came_from(live: Any, saved: Tensor) -> bool:
    saved = saved.to(live.device)
    if not _is_4bit(live):
        types = (live.dtype, torch.bfloat16, torch.float16)
        return any(torch.equal(saved.to(loaded).to(live.dtype), live) for loaded in types)
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    state = live.quant_state
    again = quantize_4bit(
        saved.to(state.dtype),
        blocksize=state.blocksize,
        compress_statistics=state.nested,
        quant_type=state.quant_type,
    )
    found, wanted = (dequantize_4bit(*one).float() for one in ((live.data, state), again))
    return bool(
        found.shape == wanted.shape
        and (found - wanted).norm() <= _REQUANTISED_ERROR * wanted.norm()
    )
