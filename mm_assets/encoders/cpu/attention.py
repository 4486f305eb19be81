"""Softmax attention with no pass over the scores but the two matrix products.

Far below zero the sigmoid is exp, and oneDNN can apply a sigmoid inside a product. So
sigmoid(score - 70) gives unnormalised weights straight from the float32 scores. The rare query with
a score near 70 shows in its sum, and is done again the plain way.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mm_assets.encoders.cpu import onednn

SPARE_COLUMNS = 8
"""Of ones after the values, so that their product with the weights sums those weights as well."""
_TILE_SCORES = 1 << 22
"""Scores that exist at once, however large the image."""
_SHIFT = 70
"""exp(-70) is still a normal number, with room below it for every weight that matters."""
_LARGEST_SUM = 2.0**-10
"""The sigmoid falls short of exp by its own value, so this bounds the error of any weight."""


def plain(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each is (heads, rows, head size). Without a batch dimension PyTorch takes its slow path."""
    return scaled_dot_product_attention(queries[None], keys[None], values[None], scale=1.0)[0]


def two_products(queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    """Takes scaled queries and centred keys, so that each query's best score is at least 0."""
    heads, patches, size = queries.shape
    shift = queries.new_full((patches,), -_SHIFT)
    step = math.ceil(patches / math.ceil(patches**2 / _TILE_SCORES))
    totals = torch.empty_like(values)
    for head in range(heads):
        for start in range(0, patches, step):
            tile = slice(start, start + step)
            weights = onednn.linear(queries[head, tile], keys[head], shift, "sigmoid")
            torch.mm(weights, values[head], out=totals[head, tile])
    sums = totals[..., size : size + 1]
    torch.div(totals[..., :size], sums, out=out)
    too_sharp = sums[..., 0] > _LARGEST_SUM
    if too_sharp.any():
        for head, rows in enumerate(too_sharp):
            one = slice(head, head + 1)
            out[one, rows] = plain(queries[one, rows], keys[one], values[one, :, :size])
