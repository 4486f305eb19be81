"""The loss, which takes the place of the library's own: a subclass's `super()` reaches it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import Trainer

from mm_assets.conversation import IGNORED
from mm_assets.errors import SettingsError
from mm_assets.training.trainer.distillation import distillation
from mm_assets.training.trainer.feeding import PIXELS


class TokenLoss:
    """Comes just before the library's class among a trainer's bases."""

    _count: Any = None
    _reached = False

    def _weigh_tokens(self: Any) -> None:
        """Has the trainer count a step's labels, whatever the model's own loss can do."""
        if self._distill and (
            self.compute_loss_func or getattr(self.args, "loss_type", "nll") != "nll"
        ):
            raise SettingsError("distill adds to the usual loss. Leave it, or the other loss, out.")
        self._stock_counts = bool(self.model_accepts_loss_kwargs or self.compute_loss_func)
        self.model_accepts_loss_kwargs = True
        self.compute_loss = _Counted(self, type(self).compute_loss)

    def compute_loss(
        self: Any,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        self._reached, num_items_in_batch = True, self._count
        stock = self._stock().compute_loss
        if not self._distill and (stock is not Trainer.compute_loss or self.compute_loss_func):
            return stock(self, model, inputs, return_outputs, num_items_in_batch=num_items_in_batch)
        labels, features = inputs["labels"], inputs[PIXELS]
        given = {name: value for name, value in inputs.items() if name != "labels"}
        given[PIXELS] = replace(features, labels=None if return_outputs else labels)
        outputs = model(**given, use_cache=False)
        taught = labels[:, 1:] != IGNORED
        logits = outputs.logits[:, :-1][taught] if return_outputs else outputs.logits[0]
        loss = cross_entropy(
            logits.float(),
            labels[:, 1:][taught].to(logits.device),
            reduction="sum",
            label_smoothing=self.args.label_smoothing_factor,
        )
        if self._distill and model.training:
            loss = loss + self._distill * distillation(logits, features.codes.extras)
        if num_items_in_batch is None:
            share = 1 / len(logits)
        else:  # Gradients are averaged over the ranks, whose labels are all in that count.
            ranks = self.args.world_size if self.args.average_tokens_across_devices else 1
            share = ranks / num_items_in_batch
        if torch.is_tensor(balance := outputs.get("aux_loss")):
            weight = self.model.config.get_text_config().router_aux_loss_coef
            loss = loss + weight * balance * len(logits)
        loss = loss.to(labels.device) * share
        return (loss, outputs) if return_outputs else loss


class _Counted:
    """Around the outermost `compute_loss`. One that does its own sums is scaled as it would be."""

    def __init__(self, trainer: Any, compute: Callable[..., Any]) -> None:
        self._trainer, self._compute = trainer, compute

    def __call__(self, *arguments: Any, num_items_in_batch: Any = None, **named: Any) -> Any:
        trainer = self._trainer
        trainer._count, trainer._reached = num_items_in_batch, False
        given = num_items_in_batch if trainer._stock_counts else None
        loss = self._compute(trainer, *arguments, num_items_in_batch=given, **named)
        if trainer._reached or not trainer.model.training:
            return loss
        if trainer._distill:
            raise SettingsError("distill needs your compute_loss to call super().compute_loss.")
        undivided = given is not num_items_in_batch and trainer.loss_is_scaled_for_ga is None
        return loss / trainer.current_gradient_accumulation_steps if undivided else loss
