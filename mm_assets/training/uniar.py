"""UniAR's two losses, from one pass through its own forward."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from mm_assets.conversation import IGNORED
from mm_assets.encoders.forward.arguments import unwrapped, without_adapters
from mm_assets.encoders.interface import UNIAR
from mm_assets.encoders.transformers.projector import on_input
from mm_assets.errors import ModelError
from mm_assets.reader.extras import TensorWithExtras
from mm_assets.training.inputs import model_inputs, require_unpacked


def uniar_loss(model: Any, batch: Mapping[str, Any], codes: Tensor) -> TensorWithExtras:
    """The sum of two mean cross-entropies, which it also has as `.text` and `.bits`.

    One is over the taught tokens, and the other over the bits of generated pictures: 0 if the batch
    has none. `batch` and `codes` are what `collate` returned.
    """
    outer = unwrapped(model)
    inner = without_adapters(outer)
    if inner.config.model_type != UNIAR or not hasattr(inner, "output_layer_vistok"):
        raise ModelError(
            f"uniar_loss needs a UniAR model with vistok_pred, which this {type(inner).__name__} "
            "is not. For other models, use model_inputs or with_cache."
        )
    require_unpacked(batch, codes)
    generated = batch["generated_flat_mask"].nonzero()[:, 0]
    inputs = model_inputs(model, *_with_filler(inner.config, batch, codes))
    labels = inputs.pop("labels")[:, 1:]
    hidden: list[Tensor] = []
    language, taught = inner.model.language_model, labels != IGNORED

    def add_losses(_: Any, __: Any, output: Any) -> Any:
        # Here, so that `DistributedDataParallel` sees the norm and the head being used.
        logits = inner.lm_head(language.norm(hidden[0][:, :-1][taught]))
        text = cross_entropy(logits.float(), labels[taught])
        predicted = output.logits.flatten(0, 1)[generated].flatten(0, -2).float()
        wanted = inputs["online_rollout_codes"][generated].flatten().long()
        bits = cross_entropy(predicted, wanted, reduction="sum") / max(len(wanted), 1)
        return text, bits

    with ExitStack() as hooks:
        keep = language.register_forward_hook(lambda *call: hidden.append(call[2][0]))
        hooks.enter_context(keep)
        hooks.enter_context(outer.register_forward_hook(add_losses))
        for name, layer in inner.visual.named_children():
            if name.startswith("bsq_output_proj"):
                # The forward makes codes bfloat16, whatever the model's type.
                hooks.enter_context(on_input(layer, lambda x: x.to(inner.lm_head.weight.dtype)))
        for layer in getattr(inner, "visual_decoder", ()):
            # It stays, since gradient checkpointing runs the layer again in the backward pass.
            if _causal not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(_causal, with_kwargs=True)
        text, bits = model(**inputs)
    return TensorWithExtras(text + bits, {"text": text, "bits": bits})


def _with_filler(
    config: Any, batch: Mapping[str, Any], codes: Tensor
) -> tuple[Mapping[str, Any], Tensor]:
    """The forward shares the positions equally among the samples, and needs some.

    So a blank picture that makes up the number follows the last sample, where nothing sees it.
    """
    missing = -len(codes) % len(batch["input_ids"]) if len(codes) else len(batch["input_ids"])
    if not missing or "attention_mask" not in batch:
        return batch, codes
    tokens = [config.vision_start_token_id, *[config.image_token_id] * missing]
    start = int(batch["attention_mask"][-1].sum())
    more = max(start + len(tokens) - batch["input_ids"].shape[1], 0)
    fills = {"input_ids": config.vision_end_token_id, "attention_mask": 0, "labels": IGNORED}
    filled = {name: pad(batch[name], (0, more), value=fill).clone() for name, fill in fills.items()}
    filled["input_ids"][-1, start : start + len(tokens)] = filled["input_ids"].new_tensor(tokens)
    filled["attention_mask"][-1, start : start + len(tokens)] = 1
    merge, grids = config.vision_config.spatial_merge_size, batch["image_grid_thw"]
    filled["image_grid_thw"] = torch.cat([grids, grids.new_tensor([[1, merge, merge * missing]])])
    return {**batch, **filled}, torch.cat([codes, codes.new_zeros((missing, *codes.shape[1:]))])


def _causal(layer: Any, arguments: tuple, named: dict[str, Any]) -> Any:
    """The forward hands these layers a mask that only FlashAttention takes.

    Padding comes last, so being causal is enough, which sdpa is without a mask and eager is not.
    """
    hidden, mask = arguments[0], named.get("attention_mask")
    kernel, length = layer.self_attn.config._attn_implementation, hidden.shape[1]
    if "flash" in kernel or mask is None or mask.shape[1:] != (length,) or not mask[:, 0].all():
        return None
    mask = None
    if kernel != "sdpa":
        mask = hidden.new_full((1, 1, length, length), torch.finfo(hidden.dtype).min).triu(1)
    return arguments, named | {"attention_mask": mask}
