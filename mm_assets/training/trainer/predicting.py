"""`predict_with_generate`. The stock step would prompt with the whole sample, reply included."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Seq2SeqTrainer

from mm_assets.conversation import IGNORED
from mm_assets.errors import SettingsError
from mm_assets.reader import facts
from mm_assets.reader.cache import Cache
from mm_assets.reader.sample import Item
from mm_assets.training.generation.answering import Answering
from mm_assets.training.trainer.base import FromCache
from mm_assets.training.trainer.batches import Collator

_SAMPLE_IDS = "sample_ids"


@dataclass(frozen=True)
class _NamingCollator(Collator):
    def __call__(self, items: Sequence[Item]) -> dict[str, Any]:
        return super().__call__(items) | {_SAMPLE_IDS: [item["sample_id"] for item in items]}


class Seq2SeqFromCache(FromCache):
    """Predictions are the answers alone, and labels the last replies, neither with a stop token."""

    _answering: Answering | None = None

    def _collator(self: Any) -> Collator:
        return _NamingCollator(self._cache.pad_token_id)

    def _require_samples(self: Any, cache: Cache) -> None:
        """A prompt with no reply can be answered, so replies are required where there is a loss."""

    def get_train_dataloader(self: Any) -> Any:
        super()._require_samples(self.train_dataset)
        return super().get_train_dataloader()

    def _prepare_inputs(self: Any, inputs: dict[str, Any]) -> Any:
        return self._wrapped._prepare_inputs(
            self, {name: value for name, value in inputs.items() if name != _SAMPLE_IDS}
        )

    def evaluation_loop(self: Any, dataloader: Any, *arguments: Any, **named: Any) -> Any:
        self._evaluated = cache = dataloader.dataset
        # Of the whole cache, since all ranks must have a loss or none.
        self._has_replies = not facts.prompts_alone(cache).any()
        # The stock class keeps the repeats that fill the ranks' last batches, and scores them too.
        self.gather_function = self.accelerator.gather_for_metrics
        try:
            return self._wrapped.evaluation_loop(self, dataloader, *arguments, **named)
        finally:
            if self._answering:
                self._answering.warn()
            self._answering = None

    def prediction_step(
        self: Any,
        model: Any,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: Any = None,
    ) -> Any:
        cache: Cache = self._evaluated
        if prediction_loss_only or not self.args.predict_with_generate:
            if not self._has_replies:
                super()._require_samples(cache)
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        answering = self._answering = self._answering or Answering(
            self.model, cache, self._generate_options()
        )
        samples = cache.select(inputs[_SAMPLE_IDS])
        prompts = [answering.prompt(samples[index]) for index in range(len(samples))]
        answers = answering.answers(prompts)
        if len(answers[0]) > 1:
            raise SettingsError(
                "A trainer keeps one prediction for each sample. For num_return_sequences, call "
                "mm_assets.generate(trainer.model, cache)."
            )
        loss = super().prediction_step(model, inputs, True)[0] if self._has_replies else None
        predictions = _padded([own[0] for own in answers], cache.pad_token_id)
        labels = _padded([answering.reference(prompt) or [] for prompt in prompts], IGNORED)
        return loss, predictions.to(self.args.device), labels.to(self.args.device)

    def _generate_options(self: Any) -> dict[str, Any]:
        if self._wrapped.prediction_step is not Seq2SeqTrainer.prediction_step:
            raise SettingsError(
                f"predict_with_generate would pass over {self._wrapped.__name__}'s own "
                "prediction_step. Remove that, or call mm_assets.generate(trainer.model, cache)."
            )
        options = {name: value for name, value in self._gen_kwargs.items() if value is not None}
        # As for an encoder-decoder. Counted with the prompt, one image would use it up.
        if longest := options.pop("max_length", None):
            options.setdefault("max_new_tokens", longest)
        if self.args.generation_config is not None:
            options.setdefault("generation_config", self.model.generation_config)
        return {"synced_gpus": self._sharded and self.args.world_size > 1} | options


def _padded(rows: Sequence[list[int]], fill: int) -> Tensor:
    """A column wider than the longest, so that it is never empty."""
    return pad_sequence([torch.tensor([*row, fill]) for row in rows], True, fill)
