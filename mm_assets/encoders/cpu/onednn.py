"""The private oneDNN operators that the CPU path uses, and the probe that vouches for them."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

_TYPICAL_ROWS = 512


def pack(weight: Tensor) -> Tensor:
    """The weight in the order that the kernel reads, and would otherwise make on each call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)


def linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None, then: str = "none", variant: str = ""
) -> Tensor:
    """`then` (`gelu` or `sigmoid`) is applied to the float32 sums, before they are rounded."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, then, [], variant)


def linear_onto(residual: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.binary(rows, residual, weight, bias, "add")


@cache
def usable(dtype: torch.dtype) -> bool:
    """Whether every operator above exists here and gives the right answer in `dtype`."""
    generator = torch.Generator().manual_seed(0)
    rows, weight, residual = (torch.randn(3, 24, 24, generator=generator) / 2).to(dtype)
    bias, far_below = residual[0], torch.full((24,), -70, dtype=dtype)
    product = rows.float() @ weight.float().T
    try:
        packed = pack(weight)
        trials = [
            (linear(rows, packed, bias), product + bias),
            (linear(rows, packed, bias, "gelu", "none"), functional.gelu(product + bias)),
            (
                linear(rows, packed, bias, "gelu", "tanh"),
                functional.gelu(product + bias, approximate="tanh"),
            ),
            (linear_onto(residual, rows, packed, bias), product + bias + residual),
            (linear_onto(residual, rows, packed, None), product + residual),
            (linear(rows, weight, far_below, "sigmoid").float().log() + 70, product),
        ]
        tolerance = max(torch.finfo(dtype).eps, 1e-4)
        return all(torch.allclose(got.float(), want, tolerance, tolerance) for got, want in trials)
    except (AttributeError, RuntimeError, TypeError):
        return False
