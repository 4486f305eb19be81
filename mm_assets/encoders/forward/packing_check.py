"""Finds out whether a model keeps packed samples apart, from two real samples' tokens.

Their features are made up, so that no projector has to run.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mm_assets.encoders.forward.arguments import (
    evaluating,
    is_sharded,
    recipe_of,
    unwrapped,
    without_adapters,
)
from mm_assets.encoders.forward.packing import packed_arguments, packed_lengths
from mm_assets.encoders.forward.recipe import feature_inputs, media_of, pad_mask
from mm_assets.encoders.interface import CODES, PICTURES
from mm_assets.encoders.transformers.projector import on_input
from mm_assets.errors import MMAssetsError, ModelError

_KNOWN_TO_PACK = ("idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe")
_passed: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
"""For each model, the kinds of input that it has passed on."""


class Probe(NamedTuple):
    ids: Tensor  # (tokens,)
    grids: Tensor  # (pictures, 3)
    media: Sequence[Mapping[str, Any]] = ()
    """As `media_of` gives them."""

    @property
    def kinds(self) -> set[str]:
        return _kinds(self.grids, self.media)


def _kinds(grids: Tensor, media: Sequence[Mapping[str, Any]]) -> set[str]:
    return {"text", *["image"][: len(grids)], *(one.get("kind", "image") for one in media)}


def require_packed_batch(model: Any, batch: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
    """Tries the model on its first packed batch of each kind: text, pictures and clips."""
    if (lengths := packed_lengths(inputs)) is None:
        return
    passed = _passed.setdefault(model, set())
    if _kinds(batch["image_grid_thw"], media_of(batch)) <= passed:
        return
    if is_sharded(model):  # A forward that one rank alone starts would wait for the others.
        if model.config.model_type not in _KNOWN_TO_PACK:
            raise ModelError(
                "model_inputs cannot try whether a sharded model keeps packed samples apart. Use "
                "collate, or with_cache and packed=True."
            )
    elif len(lengths) > len(inputs["input_ids"]):
        recipe = recipe_of(model, batch)
        require_each_kind(model, recipe, probes_of(batch, lengths.tolist(), recipe), passed)


def probes_of(batch: Mapping[str, Any], lengths: Sequence[int], recipe: str) -> list[Probe]:
    """Of a packed batch."""
    ids, grids = batch["input_ids"].cpu().flatten(), batch["image_grid_thw"].cpu().view(-1, 3)
    pads, media = pad_mask(ids, json.loads(recipe)).nonzero()[:, 0], media_of(batch)
    if media:
        filled = torch.tensor([one["positions"] for one in media]).cumsum(dim=0)
    else:  # A picture's share of the pads is its share of the patches.
        patches = grids.prod(dim=1).cumsum(dim=0)
        filled = patches * len(pads) // patches[-1:]
    owners = torch.bucketize(pads[filled - 1], torch.tensor(lengths).cumsum(dim=0), right=True)
    of_grids = (
        owners[torch.tensor([one.get("kind") != "video" for one in media])] if media else owners
    )
    return [
        Probe(own, grids[of_grids == n], list(compress(media, owners == n)))
        for n, own in enumerate(ids.split(list(lengths)))
    ]


def require_each_kind(model: Any, recipe: str, probes: Sequence[Probe], passed: set[str]) -> None:
    """The shortest sample of each kind that has not `passed` goes before another, with media if
    one has. If `model` is sharded, every rank must call this with the same probes."""
    ordered = sorted(probes, key=lambda one: (one.kinds == {"text"}, len(one.ids)))
    for first in ordered:
        if first.kinds - passed:
            _require_packing(
                model, recipe, first, next((p for p in ordered if p is not first), first)
            )
            passed |= first.kinds


def _require_packing(model: Any, recipe: str, first: Probe, last: Probe) -> None:
    trial = _Trial(model, json.loads(recipe))
    try:
        with evaluating(model), torch.inference_mode(False):
            cause = trial.fault(first, last)
    except (MMAssetsError, torch.OutOfMemoryError):
        raise
    except Exception as failure:  # Each model has its own way to fail on arguments it cannot take.
        cause = f"it fails with {failure!r}"
    if cause:
        raise ModelError(
            f"{type(trial.inner).__name__} cannot be trained packed: {cause}. Leave packing out; "
            "batches under a token budget pad very little."
        )


class _Trial:
    def __init__(self, model: Any, recipe: dict[str, Any]) -> None:
        self._model, self._recipe = model, recipe
        self.inner = without_adapters(unwrapped(model))
        self._in_float32 = False

    def fault(self, first: Probe, last: Probe) -> str | None:
        """Half precision blurs a comparison with padding, so two exact tests come first."""
        if not is_sharded(self.inner) and self._reaches(first, last):
            return "one sample reaches the next"
        word = int(first.ids[~pad_mask(first.ids, self._recipe)][-1])
        as_text = Probe(torch.full_like(first.ids, word), first.grids[:0])
        with torch.no_grad():
            padded, packed, after_text = (
                self._hidden([before, last], packs)
                for before, packs in ((first, False), (first, True), (as_text, True))
            )
        # Among experts, rounding depends on what else is in the batch.
        has_experts = any("experts" in name for name, _ in self.inner.named_parameters())
        rounding, own = 0.002 if self._in_float32 else 0.1, slice(len(first.ids), None)
        if not _error(after_text[own], packed[own]) <= (rounding if has_experts else 0.001):
            return "a sample's logits depend on the pictures of the one before"
        error = _error(packed, padded)
        return None if error <= rounding else f"its logits differ from padded ones by {error:.1%}"

    def _reaches(self, first: Probe, last: Probe) -> bool:
        """Whether the last token's output has a gradient at any token of `first`."""
        embedded: list[Tensor] = []

        def watch(_: Any, arguments: tuple, named: dict[str, Any]) -> Any:
            embedded.append(named["inputs_embeds"].detach().requires_grad_())
            return arguments, named | {"inputs_embeds": embedded[-1]}

        decoder = self.inner.get_decoder()
        with decoder.register_forward_pre_hook(watch, with_kwargs=True), torch.enable_grad():
            value = self._hidden([first, last], packed=True)[-1, 0]
        return bool(torch.autograd.grad(value, embedded[-1])[0][0, : len(first.ids)].any())

    def _hidden(self, probes: Sequence[Probe], packed: bool) -> Tensor:
        """What enters the head, a row for each token. The logits would be far larger."""
        model, recipe, seen = self.inner, self._recipe, []
        ids = pad_sequence([probe.ids for probe in probes], batch_first=True)
        real = pad_sequence([torch.ones_like(probe.ids) for probe in probes], batch_first=True)
        ids = ids.masked_fill(real == 0, probes[0].ids[-1])  # 0 may be the image pad.
        text = {"input_ids": ids.to(model.device), "attention_mask": real.to(model.device)}
        media = {
            "image_grid_thw": torch.cat([probe.grids for probe in probes]).to(model.device),
            PICTURES: json.dumps([one for probe in probes for one in probe.media]),
        }
        features = torch.cat(list(map(self._features, probes)))
        levels = (f"deepstack_{number}" for number in range(len(recipe["form"]["levels"])))
        rows = dict.fromkeys((CODES, *levels), features)
        inputs = text | feature_inputs(model, recipe, text | media, rows) | {"use_cache": False}

        def keep(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            autocast = torch.is_autocast_enabled(hidden.device.type)
            self._in_float32 = hidden.dtype == torch.float32 and not autocast
            return hidden[:, -1:]

        with on_input(model.get_output_embeddings(), keep):
            self._model(**packed_arguments(model, inputs) if packed else inputs)
        return (seen[0][0] if packed else seen[0][real.bool().to(seen[0].device)]).float()

    def _features(self, probe: Probe) -> Tensor:
        """The same whenever they are asked for."""
        pads = int(pad_mask(probe.ids, self._recipe).sum())
        width = self.inner.config.get_text_config().hidden_size
        return torch.randn(pads, width, generator=torch.Generator().manual_seed(len(probe.ids)))


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
