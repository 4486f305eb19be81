"""What TRL's trainers need besides."""

import logging
from typing import Any, ClassVar

import numpy as np
import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerBase
from trl import DPOTrainer, SFTTrainer

from mm_assets.errors import SettingsError
from mm_assets.reader import facts
from mm_assets.training.trainer import checks
from mm_assets.training.trainer.base import FromCache
from mm_assets.training.trainer.batches import PairCollator

_log = logging.getLogger("mm_assets")
_DONE_HERE = ("packing", "padding_free", "assistant_only_loss", "precompute_ref_log_probs")
"""Options that the cache sees to, and that TRL would refuse for pictures or do again."""
_CHAT = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]


class TrlFromCache(FromCache):
    _example: ClassVar[dict[str, Any]]

    def _construct(self: Any, named: dict[str, Any]) -> None:
        """TRL takes only a `datasets.Dataset`, so it is shown one row like a cache's."""
        args: Any = named.get("args")
        asked = {name: value for name in _DONE_HERE if (value := getattr(args, name, None))}
        self._packed = self._packed or bool(asked.keys() & {"packing", "padding_free"})
        if "packing" in asked and self._budget is None and args.max_length:
            self._budget = args.max_length * args.per_device_train_batch_size
        pictures: dict[str, list] = (
            {}
            if isinstance(named.get("processing_class"), PreTrainedTokenizerBase)
            else {"images": []}
        )
        example = Dataset.from_list([self._example | pictures])
        held_out = None if named.get("eval_dataset") is None else example
        try:
            for name in asked:
                setattr(args, name, False)
            self._wrapped.__init__(
                self, **named | {"train_dataset": example, "eval_dataset": held_out}
            )
        finally:
            for name, value in asked.items():
                setattr(args, name, value)
        limit = getattr(self.args, "max_length", None)
        longer = int((self._cache.lengths > (limit or np.inf)).sum())
        if longer and limit != type(self.args).max_length:
            _log.warning(
                "%d samples are longer than max_length, and are not cut. To leave them out, give "
                "max_length to open_cache.",
                longer,
            )

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset


class SftFromCache(TrlFromCache):
    _example: ClassVar = {"messages": _CHAT}

    def _stock(self) -> Any:
        return SFTTrainer


class DpoFromCache(TrlFromCache):
    _example: ClassVar = {"prompt": _CHAT[:1], "chosen": _CHAT[1:], "rejected": _CHAT[1:]}

    def _stock(self) -> Any:
        return DPOTrainer

    def _construct(self: Any, named: dict[str, Any]) -> None:
        args, reference = named.get("args"), named.get("ref_model")
        stored = "reference" in facts.contracts_of(self._cache)
        self._stored = stored and reference is None and not getattr(args, "sync_ref_model", False)
        if getattr(args, "precompute_ref_log_probs", False) and not self._stored:
            raise SettingsError(
                "precompute_ref_log_probs needs a cache that was built with reference_model, and "
                "neither ref_model nor sync_ref_model."
            )
        if self._distill:
            raise SettingsError("DPO does not distil. Leave distill out.")
        if reference is not None:
            checks.require_tower(self._cache, reference, False)
        asked = getattr(args, "precompute_ref_log_probs", False)
        super()._construct(named)
        self.args.precompute_ref_log_probs = asked
        if self.ref_model is not None:
            self._adopt(self.ref_model)

    def create_accelerator_and_postprocess(self: Any) -> None:
        super().create_accelerator_and_postprocess()
        # TRL has by now passed its check that refuses this for pictures, and has loaded no copy.
        self.precompute_ref_logps = self.args.precompute_ref_log_probs = self._stored

    def _precompute_ref_logps(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _require_samples(self: Any, cache: Any) -> None:
        super()._require_samples(cache)
        if len(single := np.flatnonzero(facts.rejected_lengths(cache) == 0)):
            raise SettingsError(
                f"DPO needs preference rows, and {len(single)} of {len(cache)} samples have no "
                f"rejected reply, such as {cache[single[0]]['sample_id']}. Open only the configs "
                "that hold pairs."
            )
        theirs, ours = (facts.fingerprints(one).get("reference") for one in (cache, self._cache))
        if theirs != ours:
            raise SettingsError(
                f"Releases {self._cache.release} and {cache.release} have another reference "
                "contract. Open every dataset on one release."
            )

    def _collator(self: Any) -> PairCollator:
        return PairCollator(self._cache.pad_token_id, False, self._stored, self.ld_alpha)

    def _lengths(self: Any) -> np.ndarray:
        chosen, rejected = self._cache.lengths, facts.rejected_lengths(self._cache)
        return chosen + rejected if self._packed else 2 * np.maximum(chosen, rejected)

    def _probe(self: Any, model: Any) -> None:
        super()._probe(model)
        if self._stored and not self.state.global_step:
            checks.require_same_reference(self._cache, model)


class PairLoss:
    """As `TokenLoss`, for DPO."""

    def _weigh_tokens(self) -> None:
        """Pairs count alike, and not tokens."""

    def _get_num_items_in_batch(self: Any, batch_samples: list, device: Any) -> Any:
        if self._budget is None or not batch_samples:
            return None
        rows = sum(len(batch["input_ids"]) for batch in batch_samples)
        return self.accelerator.reduce(torch.tensor(float(rows), device=device), "mean")

    def compute_loss(
        self: Any,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if num_items_in_batch is None or return_outputs:
            return DPOTrainer.compute_loss(self, model, inputs, return_outputs)
        # TRL gathers each pair's rewards to log their mean, which needs batches of one size.
        gather = self.accelerator.gather
        self.accelerator.gather = lambda values: gather(values.mean() if values.ndim else values)
        try:
            loss = DPOTrainer.compute_loss(self, model, inputs)
        finally:
            del self.accelerator.gather
        # Under a budget batches differ in size, and every pair of a step should count alike.
        mean_rows = num_items_in_batch / self.current_gradient_accumulation_steps
        return loss * len(inputs["input_ids"]) / mean_rows
