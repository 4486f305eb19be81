"""Picks what to add to a trainer's class."""

from typing import Any, TypeVar, cast

from mm_assets.errors import SettingsError
from mm_assets.libraries import require_library

T = TypeVar("T", bound=type)


def with_cache(trainer_class: T) -> T:
    """A subclass of `Trainer`, of TRL's SFT, DPO or GRPO trainer, or of yours, that reads a cache.

    It takes caches as its datasets, and also `tokens_per_batch`, `packed` and `distill`.
    """
    require_library("transformers", "5.27", "with_cache")
    from transformers import Seq2SeqTrainer, Trainer

    from mm_assets.training.trainer.base import FromCache
    from mm_assets.training.trainer.losses import TokenLoss

    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise SettingsError(f"Give with_cache a trainer's class, and not {trainer_class!r}.")
    if issubclass(trainer_class, FromCache):
        return trainer_class
    stock: Any = Trainer
    added: Any = FromCache
    loss: Any = TokenLoss
    if any(one.__module__.startswith("trl.") for one in trainer_class.__mro__):
        require_library("trl", "1.20", "with_cache")
        from mm_assets.training.trainer import trl

        if issubclass(trainer_class, trl.SFTTrainer):
            stock, added = trl.SFTTrainer, trl.SftFromCache
        elif issubclass(trainer_class, trl.DPOTrainer):
            stock, added, loss = trl.DPOTrainer, trl.DpoFromCache, trl.PairLoss
        elif any(one.__name__ == "GRPOTrainer" for one in trainer_class.__mro__):
            require_library("trl", "1.21", "GRPO from a cache")
            from mm_assets.training.trainer import grpo

            stock, added, loss = grpo.GRPOTrainer, grpo.GrpoFromCache, grpo.CachedPrompts
        if stock is Trainer or not issubclass(trainer_class, stock):
            raise SettingsError(
                "Of TRL's trainers, with_cache takes SFTTrainer, DPOTrainer and GRPOTrainer, and "
                f"not {trainer_class.__name__}."
            )
    elif issubclass(trainer_class, Seq2SeqTrainer):
        from mm_assets.training.trainer.predicting import Seq2SeqFromCache

        added = Seq2SeqFromCache
    own = () if trainer_class is stock else (trainer_class,)
    bases = (added, *own, type(stock.__name__, (loss, stock), {}))
    return cast(T, type(trainer_class.__name__, bases, {"_wrapped": trainer_class}))
