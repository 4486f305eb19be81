"""What must hold of a model before it takes a step from a cache."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mm_assets.conversation import IGNORED
from mm_assets.encoders.forward.arguments import recipe_of, unwrapped, without_adapters
from mm_assets.encoders.forward.packing_check import probes_of, require_each_kind
from mm_assets.encoders.verify import UNCOMPARED
from mm_assets.errors import ModelError, SettingsError
from mm_assets.reader.cache import Cache
from mm_assets.reader.facts import contracts_of, media_counts, prompts_alone
from mm_assets.reader.packing import collate_packed
from mm_assets.training.trainer.batches import REFERENCE, Collator
from mm_assets.training.trainer.feeding import PIXELS

_REFERENCE_NATS = 0.1
"""For a token, on average. bfloat16 and int8 features stay well below it."""


def require_replies(cache: Cache, trainer: str) -> None:
    """A sample with no label would make a loss NaN, or be counted without adding to it."""
    if len(alone := np.flatnonzero(prompts_alone(cache))):
        source = cache[alone[0]]["source"]
        raise SettingsError(
            f"{trainer} needs replies, and {len(alone):,} of {len(cache):,} samples are prompts "
            f"with no reply, such as {source['shard']}, row {source['row']}. Answer those with "
            "generate, or train on them with GRPOTrainer. If a field holds their replies, build "
            'with it named, as in columns={"completion": "solution"}. To leave them out, build '
            'with where="supervised_tokens > 0".'
        )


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
        collated = Collator(cache.pad_token_id)([item])
        batch = {name: value.to(unwrapped(model).device) for name, value in collated.items()}
        labels = batch.pop("labels")
        batch[PIXELS] = replace(batch[PIXELS], labels=labels)
        with torch.no_grad():
            logits = model(**batch, use_cache=False).logits[0].float()
        live = logits.log_softmax(-1).gather(1, labels[labels != IGNORED][:, None])[:, 0]
        errors.append(live.cpu() - item["extras"][REFERENCE][: len(live)])
    if not (error := float(torch.cat(errors).abs().mean())) <= _REFERENCE_NATS:
        raise ModelError(
            f"The cache's reference log-probabilities, from "
            f"{contracts_of(cache)['reference'].details['model']}, are {error:.2f} nats a token "
            "from this model's. Build with this model as reference_model, or give ref_model."
        )


def require_packing(cache: Cache, model: Any) -> None:
    items = _probes(cache)
    batch, _ = collate_packed(items)
    recipe = recipe_of(unwrapped(model), batch)
    probes = probes_of(batch, [len(item["input_ids"]) for item in items], recipe)
    require_each_kind(model, recipe, probes, set())


def _probes(cache: Cache) -> list[dict[str, Any]]:
    """The two shortest samples, with media if any have, and the shortest with each kind."""
    has = media_counts(cache) > 0
    order = np.lexsort((cache.lengths, ~has.any(axis=1)))
    of_each_kind = [index for kind in has.T for index in order[kind[order]][:1]]
    return [cache[index] for index in dict.fromkeys([*order[:2], *of_each_kind])]
