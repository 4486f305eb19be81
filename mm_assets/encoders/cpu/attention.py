"""Softmax attention with no pass over the scores but the two matrix products.

Far below zero the sigmoid is exp, and oneDNN can apply a sigmoid inside a product. So
sigmoid(score - 70) gives unnormalised weights straight from the float32 scores. The rare query with
a score near 70 shows in its sum, and is done again the plain way: slower, never wrong.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mm_assets.encoders.cpu import onednn

_VECTOR = 16
_TILE_SCORES = 1 << 20
"""Scores that exist at once, however large the image. So few stay in a core's cache."""
_SHIFT = 70
"""exp(-70) is still a normal number, with room below it for every weight that matters."""
_LARGEST_SUM = 2.0**-10
"""The sigmoid falls short of exp by its own value, so this bounds the error of any weight."""


def plain(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each is (heads, rows, head size). Without a batch dimension PyTorch takes its slow path."""
    return scaled_dot_product_attention(queries[None], keys[None], values[None], scale=1.0)[0]


def padded(size: int) -> int:
    """Values are multiplied in whole vectors. Ones in the spare room sum the weights for free."""
    return size + -size % _VECTOR


def two_products(queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    """Takes scaled queries and centred keys, so that each query's best score is at least 0."""
    heads, patches, size = queries.shape
    shift = queries.new_full((patches,), -_SHIFT)
    step = math.ceil(patches / math.ceil(patches**2 / _TILE_SCORES))
    totals = values.new_empty(values.shape)
    has_ones = values.shape[-1] > size
    sums = totals[..., size : size + 1] if has_ones else values.new_empty(heads, patches, 1)
    for head in range(heads):
        for start in range(0, patches, step):
            tile = slice(start, start + step)
            weights = onednn.linear(queries[head, tile], keys[head], shift, "sigmoid")
            torch.mm(weights, values[head], out=totals[head, tile])
            if not has_ones:
                torch.sum(weights, 1, keepdim=True, out=sums[head, tile])
    torch.div(totals[..., :size], sums, out=out)
    too_sharp = sums[..., 0] > _LARGEST_SUM
    if too_sharp.any():
        for head, rows in enumerate(too_sharp):
            one = slice(head, head + 1)
            out[one, rows] = plain(queries[one, rows], keys[one], values[one, :, :size])
