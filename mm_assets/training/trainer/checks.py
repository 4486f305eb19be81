"""What must hold of a model before it takes a step from a cache."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm_assets.conversation import IGNORED
from mm_assets.encoders.forward.arguments import unwrapped, without_adapters
from mm_assets.encoders.verify import UNCOMPARED
from mm_assets.errors import MMAssetsError, ModelError
from mm_assets.reader.cache import Cache
from mm_assets.reader.facts import contracts_of, picture_counts
from mm_assets.training.trainer.batches import REFERENCE, Collator
from mm_assets.training.trainer.feeding import PIXELS, autocasts

_REFERENCE_NATS = 0.1
"""For a token, on average. bfloat16 and int8 features stay well below it."""


def require_tower(cache: Cache, model: Any, sharded: bool) -> None:
    """Where a trainer shards a model, a rank may hold none of it, so its checkpoint is checked."""
    origin = without_adapters(model).name_or_path
    cache.verify(model=origin if sharded and origin else model)


def require_same_tower(cache: Cache, saved: Any, model: Any) -> None:
    """Of a checkpoint that is about to be loaded into `model`, whose types it takes."""
    for name, weight in saved.named_parameters():
        weight.data = weight.data.to(model.get_parameter(name).dtype)
    try:
        cache.verify(model=saved)
    except ModelError as error:
        if UNCOMPARED not in str(error):
            raise


def require_same_reference(cache: Cache, model: Any) -> None:
    """Stored values take the place of a copy of the model as it is before training."""
    errors = []
    for item in _probes(cache):
        batch = _batch(cache, model, [item], False)
        wanted = batch["labels"][batch["labels"] != IGNORED]
        with torch.no_grad():
            live = _logits(model, batch).log_softmax(-1).gather(1, wanted[:, None])[:, 0]
        errors.append(live.cpu() - item["extras"][REFERENCE][: len(live)])
    if not (error := float(torch.cat(errors).abs().mean())) <= _REFERENCE_NATS:
        raise ModelError(
            f"The cache's reference log-probabilities, from "
            f"{contracts_of(cache)['reference'].details['model']}, are {error:.2f} nats a token "
            "from this model's. Build with this model as reference_model, or give ref_model."
        )


def require_packing(cache: Cache, model: Any, sharded: bool) -> None:
    inner = without_adapters(unwrapped(model))
    try:
        cause = _packing_fault(cache, model, sharded)
    except (MMAssetsError, torch.OutOfMemoryError):
        raise
    except Exception as failure:  # Each model has its own way to fail on arguments it cannot take.
        cause = f"it fails with {failure!r}"
    if cause:
        raise ModelError(
            f"{type(inner).__name__} cannot be trained packed: {cause}. Leave packing out; "
            "tokens_per_batch alone pads very little."
        )


def _packing_fault(cache: Cache, model: Any, sharded: bool) -> str | None:
    """Half precision blurs a comparison with padding, so two exact tests come first."""
    probes, inner = _probes(cache), without_adapters(unwrapped(model))
    first, last = probes[-1], probes[0]
    if not sharded and _reaches(
        model, _batch(cache, model, [first, last], True), len(first["labels"])
    ):
        return "one sample reaches the next"
    with torch.no_grad():
        padded, packed, after_text = (
            _logits(model, _batch(cache, model, [before, last], packs))
            for before, packs in ((first, False), (first, True), (_as_text(first), True))
        )
    own = int((last["labels"] != IGNORED).sum())
    # Among experts, rounding depends on what else is in the batch.
    has_experts = any("experts" in name for name, _ in inner.named_parameters())
    is_float32 = inner.dtype == torch.float32 and not autocasts(unwrapped(model))
    rounding = 0.002 if is_float32 else 0.1
    if not _error(after_text[-own:], packed[-own:]) <= (rounding if has_experts else 0.001):
        return "a sample's logits depend on the pictures of the one before"
    error = _error(packed, padded)
    return None if error <= rounding else f"its logits differ from padded ones by {error:.1%}"


def _reaches(model: Any, batch: dict[str, Any], tokens: int) -> bool:
    """Whether the last logits have a gradient at any of the first `tokens`."""
    embedded: list[Tensor] = []

    def watch(_: Any, arguments: tuple, named: dict[str, Any]) -> Any:
        embedded.append(named["inputs_embeds"].detach().requires_grad_())
        return arguments, named | {"inputs_embeds": embedded[-1]}

    decoder = without_adapters(unwrapped(model)).get_decoder()
    with decoder.register_forward_pre_hook(watch, with_kwargs=True), torch.enable_grad():
        size = _logits(model, batch)[-1].square().mean()
    return bool(torch.autograd.grad(size, embedded[-1])[0][0, :tokens].any())


def _as_text(item: dict[str, Any]) -> dict[str, Any]:
    """As long, with as many labels, and with no picture."""
    word = item["labels"][item["labels"] != IGNORED][0]
    return item | {
        "input_ids": torch.full_like(item["input_ids"], word),
        "extras": {name: rows[:0] for name, rows in item["extras"].items()},
        "preprocessing": {"images": []},
        **{n: item[n][:0] for n in ("visual_codes_packed", "image_grid_thw", "image_spans")},
    }


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def _probes(cache: Cache) -> list[dict[str, Any]]:
    """The two shortest samples, with pictures if any have."""
    order = np.lexsort((cache.lengths, picture_counts(cache) == 0))
    return [cache[index] for index in order[:2]]


def _batch(cache: Cache, model: Any, items: list[dict[str, Any]], packed: bool) -> dict[str, Any]:
    batch = Collator(cache.pad_token_id, packed)(items)
    return {name: value.to(unwrapped(model).device) for name, value in batch.items()}


def _logits(model: Any, batch: dict[str, Any]) -> Tensor:
    """A row for each label."""
    text = {name: batch[name] for name in ("input_ids", "attention_mask")}
    features = {PIXELS: replace(batch[PIXELS], labels=batch["labels"])}
    return model(**text, **features, use_cache=False).logits[0].float()
