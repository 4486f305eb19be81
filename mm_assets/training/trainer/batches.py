"""Batches in the shape that a trainer expects, and the order of those under a token budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from mm_assets.conversation import IGNORED
from mm_assets.encoders.interface import ENCODERS, PICTURES, RECIPE
from mm_assets.reader.batches import Item, collate
from mm_assets.reader.sampling.coming import LookingAhead
from mm_assets.reader.sampling.epochs import Rules, draw
from mm_assets.reader.sampling.sampler import TokenBudgetSampler
from mm_assets.reader.sampling.weights import shares_of
from mm_assets.training.trainer.feeding import PIXELS, CachedFeatures

REFERENCE = "reference_logprobs"


@dataclass(frozen=True)
class Collator:
    pad_token_id: int
    packed: bool = False

    def __call__(self, items: Sequence[Item]) -> dict[str, Any]:
        batch, codes = collate(items, self.pad_token_id)
        described = {n: batch[n] for n in ("image_grid_thw", RECIPE, PICTURES) if n in batch}
        described[ENCODERS] = ()  # The trainer has compared the tower before setting it aside.
        text = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
        return text | {PIXELS: CachedFeatures(described, codes, self.packed)}


@dataclass(frozen=True)
class PairCollator(Collator):
    """As TRL's: every chosen reply, and then every rejected one."""

    stored_reference: bool = False
    tail_weight: float | None = None
    """TRL's `ld_alpha`: of the tokens by which one reply is the longer."""

    def __call__(self, items: Sequence[Item]) -> dict[str, Any]:
        batch = super().__call__([*items, *map(_rejected_side, items)])
        batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
        if self.stored_reference:
            sums = torch.tensor(list(map(self._reference_sums, items)))
            batch["ref_chosen_logps"], batch["ref_rejected_logps"] = sums.T.contiguous()
        return batch

    def _reference_sums(self, item: Item) -> list[float]:
        sides = item["extras"][REFERENCE].tensor_split([int((item["labels"] != IGNORED).sum())])
        shared, weight = min(map(len, sides)), 1 if self.tail_weight is None else self.tail_weight
        return [float(side[:shared].sum() + weight * side[shared:].sum()) for side in sides]


def _rejected_side(item: Item) -> Item:
    ids = item["rejected_input_ids"]
    return {
        **item,
        "input_ids": ids,
        "labels": item["rejected_labels"],
        "generated_sequence_mask": torch.zeros_like(ids, dtype=torch.bool),
    }


class EvenEpochs:
    """The sampler's epochs end to end, cut into stretches as long as its first.

    A trainer finds its place by dividing, so its epochs must be of one length, which the sampler's
    are only nearly.
    """

    def __init__(self, sampler: TokenBudgetSampler) -> None:
        self._sampler, self._epoch = sampler, 0
        self._starts = [0, len(sampler)]

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._starts[1]

    def __iter__(self) -> Iterator[list[int]]:
        return islice(self._from(self._epoch * len(self)), len(self))

    def _from(self, step: int) -> Iterator[list[int]]:
        for epoch in count():
            self._sampler.set_epoch(epoch)
            if epoch + 1 == len(self._starts):
                self._starts.append(self._starts[-1] + len(self._sampler))
            if step < self._starts[epoch + 1]:
                yield from islice(self._sampler.preview(), max(step - self._starts[epoch], 0), None)


class WeightedOrder(Sampler[int]):
    """A shuffled epoch that shows each dataset as often as its weight says."""

    def __init__(self, lengths: np.ndarray, seed: int) -> None:
        self._total, self._shares, self._epoch = len(lengths), shares_of(lengths), 0
        self._rules = Rules(
            tokens_per_batch=1,
            seed=seed,
            max_batch_size=None,
            batch_size_divisor=1,
            rounding="floor",
            packed=False,
            uneven="repeat",
        )

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._total + sum(one.count - len(one.members) for one in self._shares.values())

    def __iter__(self) -> Iterator[int]:
        drawn = draw(self._total, self._shares, self._rules, self._epoch)
        return map(int, self._rules.random(0, self._epoch).permutation(drawn))


def looking_ahead(loader: Any) -> Any:
    """Accelerate has sharded it by now, so the batches that come are this rank's own."""
    inner = getattr(loader, "base_dataloader", None)
    # Not a stateful one, whose saved place would run ahead too.
    if type(inner) is DataLoader and inner.batch_sampler is not None:
        vars(inner)["batch_sampler"] = LookingAhead(inner.batch_sampler)
    return loader


class BudgetLoader(DataLoader):
    """Accelerate never sees it, since its sampler shards already."""

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)  # type: ignore[union-attr]
