"""Which modules of a transformers model are its language model, its tower and its projector."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mm_assets.encoders.interface import UNIAR

_OTHER_SENSES = re.compile(r"audio|speech|sound")
_PROJECTOR = re.compile(r"projector|merger|connector|aligner|adapter|embed_vision|resampler")
_UNIAR_TOWER = re.compile(r"model\.visual\.(patch_embed|pos_embed|blocks|bsq_input_proj)")


def language_parts(model: Any) -> dict[str, nn.Module]:
    """All that has nothing to do with pictures."""
    own = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    return dict(_outermost(model, lambda name, part: part in own or _OTHER_SENSES.search(name)))


def projectors(model: Any) -> dict[str, nn.Module]:
    language = language_parts(model)

    def ends_search(name: str, part: nn.Module) -> bool:
        named = _PROJECTOR.search(name) and not isinstance(part, nn.ModuleList | nn.ModuleDict)
        return bool(named) or name in language or is_block(part)

    found = _outermost(model, ends_search)
    return {n: part for n, part in found if _PROJECTOR.search(n) and n not in language}


def tower_blocks(model: Any) -> list[nn.Module]:
    others = language_parts(model) | projectors(model)
    found = _outermost(model, lambda name, part: name in others or is_block(part))
    return [part for name, part in found if name not in others]


def tower_weights(model: Any, cut: str) -> dict[str, torch.Tensor]:
    """The weights that cached features stand in for, with any adapters on them."""
    state = model.state_dict(keep_vars=True)
    if model.config.model_type == UNIAR:
        return {name: weight for name, weight in state.items() if _UNIAR_TOWER.match(name)}
    live = [*language_parts(model), *(projectors(model) if cut == "tower" else ())]
    # A loose weight, such as a learnt line break, is put between the projector's outputs.
    loose = [model, model.base_model] if cut == "tower" else []
    trained = {id(weight) for part in loose for weight in part.parameters(recurse=False)}
    prefixes = tuple(f"{name}." for name in live)
    return {
        name: weight
        for name, weight in state.items()
        if not name.startswith(prefixes) and id(weight) not in trained
    }


def is_block(part: nn.Module) -> bool:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return isinstance(part, GradientCheckpointingLayer)


def _outermost(root: nn.Module, wanted: Any, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, part in root.named_children():
        if wanted(prefix + name, part):
            yield prefix + name, part
        else:
            yield from _outermost(part, wanted, f"{prefix}{name}.")
