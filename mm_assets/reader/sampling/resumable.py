"""A loader whose state counts the steps that the trainer took, not those fetched ahead."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from mm_assets.errors import SettingsError
from mm_assets.reader.sampling.sampler import TokenBudgetSampler


class _Preview:
    def __init__(self, sampler: TokenBudgetSampler) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[list[int]]:
        return self._sampler.preview()


class ResumableLoader:
    """A `DataLoader` over `sampler`, which takes `options`. Resumes with any ranks and workers."""

    def __init__(self, dataset: Any, sampler: TokenBudgetSampler, **options: Any) -> None:
        if not options.get("in_order", True):
            raise SettingsError("A resume needs batches in their order. Leave in_order out.")
        if len(dataset) != (samples := len(sampler._lengths)):
            raise SettingsError(
                f"The dataset has {len(dataset)} samples, but the sampler has {samples} lengths. "
                "Make the sampler from this cache's lengths."
            )
        self.sampler = sampler
        # A DataLoader otherwise draws on the global generator, and a resume would shift dropout.
        self._generator = torch.Generator()
        options = {"generator": self._generator, **options}
        self._loader = DataLoader(dataset, batch_sampler=_Preview(sampler), **options)

    @property
    def epoch(self) -> int:
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        seeds = np.random.SeedSequence([self.sampler.seed, self.epoch, self.sampler.rank])
        self._generator.manual_seed(int(seeds.generate_state(1)[0]))
        # Workers read ahead through the preview; the sampler itself advances only with the trainer.
        return (batch for batch, _ in zip(self._loader, self.sampler, strict=True))

    def state_dict(self) -> dict[str, Any]:
        return self.sampler.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.sampler.load_state_dict(state_dict)
