"""The tower's dense layers."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype

    def put(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor, placement: Placement) -> None:
        self._weight, self._bias = placement.put(weight), placement.put(bias)

    def __call__(self, rows: Tensor) -> Tensor:
        return functional.linear(rows, self._weight, self._bias)


class Norm:
    def __init__(self, weight: Tensor, bias: Tensor, placement: Placement) -> None:
        self._weight, self._bias = placement.put(weight), placement.put(bias)

    def __call__(self, rows: Tensor) -> Tensor:
        shape = self._weight.shape
        return functional.layer_norm(rows.view(-1, *shape), shape, self._weight, self._bias, 1e-6)


def pair(weights: Mapping[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


class Projection:
    def __init__(self, weights: Mapping[str, Tensor], name: str, placement: Placement) -> None:
        self._norm = Norm(*pair(weights, f"{name}.norm"), placement)
        weight, bias = pair(weights, f"{name}.linear_fc1")
        self._inner = weight.shape[1]
        self._up = Linear(weight, bias, placement)
        self._down = Linear(*pair(weights, f"{name}.linear_fc2"), placement)

    def __call__(self, rows: Tensor) -> Tensor:
        return self._down(functional.gelu(self._up(self._norm(rows).view(-1, self._inner))))
