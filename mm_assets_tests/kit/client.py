"""What a program that uses only the public interface sees of a release, as plain JSON."""

import hashlib
import json
from contextlib import suppress
from functools import partial

import torch

from mm_assets import ResumableLoader, TokenBudgetSampler, collate, collate_packed, open_cache
from mm_assets.errors import SettingsError

STEPS_BEFORE_SAVING = 2


def plain(value):
    if isinstance(value, torch.Tensor):
        dense = value.as_subclass(torch.Tensor).contiguous()
        data = dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""
        return f"{value.dtype}{list(value.shape)} {hashlib.sha256(data).hexdigest()[:16]}"
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def packed(items):
    """None for a model whose samples `collate_packed` refuses."""
    with suppress(SettingsError):
        return plain(collate_packed(items))


def loader_of(cache):
    sampler = TokenBudgetSampler(cache.lengths, tokens_per_batch=200, seed=3)
    to_batch = partial(collate, pad_token_id=cache.pad_token_id)
    return ResumableLoader(cache, sampler, collate_fn=to_batch)


def view(store, release=None, **places):
    cache = open_cache(store, release=release, **places)
    items = list(cache)
    loader = loader_of(open_cache(store, "train", release))
    steps = iter(loader)
    for _ in range(STEPS_BEFORE_SAVING):
        next(steps, None)
    return {
        "release": cache.release,
        "pad_token_id": cache.pad_token_id,
        "manifest": json.loads(cache.manifest.to_json(orient="records")),
        "rejects": json.loads(cache.rejects.to_json(orient="records")),
        "items": plain(items),
        "batch": plain(collate(items[:3], cache.pad_token_id)),
        "packed_batch": packed(items[:3]),
        "picture_sizes": [[list(one.size) for one in cache.images(item)] for item in items],
        "loader_state": loader.state_dict(),
        "batches_after_state": [batch["sample_ids"] for batch, _ in steps],
    }
