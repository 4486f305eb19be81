"""The tower's dense layers, fused where the device allows it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from mm_assets.encoders.cpu import onednn

Weights = Mapping[str, Tensor]

_NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class TensorOptions:
    device: torch.device
    dtype: torch.dtype

    @property
    def has_onednn(self) -> bool:
        return self.device.type == "cpu" and onednn.usable(self.dtype)

    def put(self, tensor: Tensor) -> Tensor:
        # Always a copy: a view would keep the whole of a mapped checkpoint file in memory.
        return tensor.detach().to(self.device, self.dtype, copy=True)


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None, options: TensorOptions) -> None:
        self.inputs = weight.shape[1]
        self._fused = options.has_onednn
        self._bias = None if bias is None else options.put(bias)
        if self._fused:
            self._weight = onednn.pack(weight.detach().to(options.dtype))
        else:
            self._weight = options.put(weight)

    @classmethod
    def read(cls, weights: Weights, name: str, options: TensorOptions) -> Self:
        return cls(weights[f"{name}.weight"], weights[f"{name}.bias"], options)

    def __call__(self, rows: Tensor) -> Tensor:
        if self._fused:
            return onednn.linear(rows, self._weight, self._bias)
        return functional.linear(rows, self._weight, self._bias)

    def then_gelu(self, rows: Tensor, approximation: str) -> Tensor:
        if self._fused:
            return onednn.linear(rows, self._weight, self._bias, "gelu", approximation)
        return functional.gelu(self(rows), approximate=approximation)

    def onto(self, residual: Tensor, rows: Tensor) -> Tensor:
        if self._fused:
            return onednn.linear_onto(residual, rows, self._weight, self._bias)
        return self(rows).add_(residual)


class Norm:
    def __init__(self, weights: Weights, name: str, options: TensorOptions) -> None:
        self._weight = options.put(weights[f"{name}.weight"])
        self._bias = options.put(weights[f"{name}.bias"])

    def __call__(self, rows: Tensor) -> Tensor:
        """A norm that is wider than the rows takes several at a time, and leaves them joined."""
        width = self._weight.shape
        joined = rows.view(-1, *width)
        return functional.layer_norm(joined, width, self._weight, self._bias, _NORM_EPSILON)


class Projection:
    """A quantiser's head or a merger. The shapes of its weights say where patches are joined."""

    def __init__(self, weights: Weights, name: str, options: TensorOptions) -> None:
        self._norm = Norm(weights, f"{name}.norm", options)
        self._up = Linear.read(weights, f"{name}.linear_fc1", options)
        self._down = Linear.read(weights, f"{name}.linear_fc2", options)

    def __call__(self, rows: Tensor) -> Tensor:
        return self._down(self._up.then_gelu(self._norm(rows).view(-1, self._up.inputs), "none"))
