"""What `with_cache` adds to any trainer."""

import inspect
import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from mm_assets.encoders.forward.arguments import unwrapped, without_adapters
from mm_assets.errors import ModelError, SettingsError
from mm_assets.reader import facts
from mm_assets.reader.cache import Cache
from mm_assets.reader.sampling.sampler import TokenBudgetSampler
from mm_assets.reader.sampling.weights import shares_of, weighted
from mm_assets.training.inputs import freeze_tower
from mm_assets.training.trainer import checks, record, saving
from mm_assets.training.trainer.adapters import drop_tower_adapters
from mm_assets.training.trainer.aside import bring_back, set_aside
from mm_assets.training.trainer.batches import (
    BudgetLoader,
    Collator,
    EvenEpochs,
    WeightedOrder,
    looking_ahead,
)
from mm_assets.training.trainer.feeding import accept_features

_log = logging.getLogger("mm_assets")
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "multiprocessing_context",
    "prefetch_factor",
)


class FromCache:
    """Comes before a `Trainer` among a class's bases."""

    _wrapped: Any
    """That trainer's class."""

    def __init__(
        self: Any,
        *arguments: Any,
        tokens_per_batch: int | None = None,
        packed: bool = False,
        distill: float = 0.0,
        **named: Any,
    ) -> None:
        names = list(inspect.signature(self._stock().__init__).parameters)[1:]
        named = dict(zip(names, arguments, strict=False)) | named
        if named.get("formatting_func") is not None:
            raise SettingsError(
                "A cache holds finished samples. Leave formatting_func out, and have a function "
                f"such as to_chat give each row its messages before the build:{self._way_in()}"
            )
        if named.get("data_collator") is not None:
            raise SettingsError("A cache holds finished samples. Leave data_collator out.")
        train, held_out = named.get("train_dataset"), named.get("eval_dataset")
        self._cache = next(iter(_caches(train, held_out)), None)
        self._require_caches(train, held_out)
        if not distill >= 0 or (distill and "teacher" not in facts.contracts_of(self._cache)):
            raise SettingsError("distill is a weight from 0 up, and needs a teacher_model's cache.")
        self._budget, self._packed, self._distill = tokens_per_batch, packed, distill
        self._cut = facts.contracts_of(self._cache)["encoder"].identity.get("cut", "projector")
        self._adopted, self._probed = None, False
        self._construct(named)
        model = without_adapters(unwrapped(self.model))
        self._processor = saving.processor_for(self._cache, model, self.processing_class)
        self.train_dataset, self.eval_dataset = train, held_out
        self.data_collator = self._collator()
        if self._packed and self._budget is None:
            self._budget = math.ceil(self._lengths().mean() * self.args.train_batch_size)
        self._weigh_tokens()
        self.add_callback(_BeforeFirstStep(self))

    def _stock(self: Any) -> Any:
        """The library's class, of which `_wrapped` may be a subclass."""
        return Trainer

    def _construct(self: Any, named: dict[str, Any]) -> None:
        self._wrapped.__init__(self, **named)

    def _collator(self: Any) -> Collator:
        return Collator(self._cache.pad_token_id)

    def _lengths(self: Any) -> np.ndarray:
        return self._cache.lengths

    def _way_in(self: Any) -> str:
        return (
            '\n\n    result = build(dataset.map(to_chat), model=MODEL, store="cache")\n'
            f"    trainer = with_cache({self._wrapped.__name__})"
            '(model=MODEL, train_dataset=open_cache(result, split="train"))'
        )

    def _require_caches(self: Any, *datasets: Any) -> None:
        caches = _caches(*datasets)
        if not caches or not all(isinstance(cache, Cache) for cache in caches):
            raise SettingsError(
                "with_cache takes its datasets from open_cache. For a part of a cache, use its "
                f"select. To train on a Dataset, build a cache of it first:{self._way_in()}"
            )
        ours = facts.fingerprints(self._cache)
        for cache in caches:
            cache.require_split()
            if not len(cache):
                raise SettingsError(
                    f"A dataset has none of release {cache.release}'s samples. Choose another "
                    "split or filter, or leave it out."
                )
            theirs = facts.fingerprints(cache)
            if other := [kind for kind in ("tokenizer", "encoder") if ours[kind] != theirs[kind]]:
                raise SettingsError(
                    f"Releases {self._cache.release} and {cache.release} have another {other[0]} "
                    "contract. Open every dataset on one release."
                )
            self._require_samples(cache)

    def _require_samples(self: Any, cache: Cache) -> None:
        checks.require_replies(cache, type(self).__name__)

    # The model

    def create_accelerator_and_postprocess(self: Any) -> None:
        """A trainer calls this once PEFT has wrapped the model, and before it moves it."""
        if self._cut == "tower" and not facts.media_counts(self._cache).any(axis=1).all():
            # A rank whose batch has no picture or clip does not run the projector.
            self.args.ddp_find_unused_parameters = True
        self._wrapped.create_accelerator_and_postprocess(self)
        self._require_supported()
        if self.model is not None and self.model is not self._adopted:
            self._adopted = self._adopt(self.model)

    def call_model_init(self: Any, trial: Any = None) -> Any:
        self._adopted = self._adopt(self._wrapped.call_model_init(self, trial))
        return self._adopted

    @property
    def _sharded(self: Any) -> bool:
        return self.is_fsdp_enabled or self.is_deepspeed_enabled

    def _require_supported(self: Any) -> None:
        parallel = self.accelerator.parallelism_config
        if self.args.n_gpu > 1 and not getattr(self.model, "hf_device_map", None):
            raise SettingsError(
                "with_cache needs a process for each GPU. Start it with torchrun, or show it one "
                "GPU with CUDA_VISIBLE_DEVICES."
            )
        if parallel and parallel.non_data_parallel_size > 1:
            raise SettingsError("with_cache does not support tensor or sequence parallelism.")

    def _adopt(self: Any, model: Any) -> Any:
        outer = unwrapped(model)
        if facts.contracts_of(self._cache)["encoder"].identity["family"] == "uniar":
            raise ModelError("UniAR has two losses and its own forward. Train it with uniar_loss.")
        bring_back(outer)
        drop_tower_adapters(outer, self._cut)
        checks.require_tower(self._cache, outer, self._sharded)
        freeze_tower(outer, self._cut)
        amp = self.accelerator.native_amp
        autocast = _AUTOCAST.get(self.accelerator.mixed_precision) if amp else None
        accept_features(outer, autocast, in_step=self._sharded and self._cut == "tower")
        self._set_aside(outer)
        return model

    def _set_aside(self: Any, model: Any) -> None:
        if not self._sharded:
            set_aside(without_adapters(unwrapped(model)), self._cut)

    def _probe(self: Any, model: Any) -> None:
        if self._packed:
            checks.require_packing(self._cache, model)

    # Batches

    def _get_collator_with_removed_columns(
        self, data_collator: Any, description: Any = None
    ) -> Any:
        return data_collator

    def _get_dataloader(self: Any, dataset: Any, *arguments: Any, **named: Any) -> Any:
        self._require_caches(dataset)
        loader = self._wrapped._get_dataloader(self, dataset, *arguments, **named)
        return looking_ahead(loader)

    def _get_train_sampler(self: Any, train_dataset: Any = None) -> Any:
        cache = self.train_dataset if train_dataset is None else train_dataset
        if shares_of(cache.lengths):
            if self.args.train_sampling_strategy != "random":
                raise SettingsError(
                    "The release weighs its datasets, which needs the random "
                    "train_sampling_strategy. To group by length, give tokens_per_batch."
                )
            seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
            return WeightedOrder(cache.lengths, seed)
        return self._wrapped._get_train_sampler(self, self._for_sampler(cache))

    def _get_eval_sampler(self: Any, eval_dataset: Any) -> Any:
        return self._wrapped._get_eval_sampler(self, self._for_sampler(eval_dataset))

    def _for_sampler(self: Any, cache: Cache) -> Any:
        by_length = self.args.train_sampling_strategy in ("group_by_length", "batch_rebalance")
        return _LengthsOnly(cache.lengths) if by_length else cache

    def _batching(self: Any) -> dict[str, Any]:
        args = self.args
        usual = {"batch_size": args.train_batch_size, "strategy": args.train_sampling_strategy}
        return {
            "tokens_per_batch": self._budget,
            **(usual if self._budget is None else {"packed": self._packed}),
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "world_size": args.world_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
        }

    def get_train_dataloader(self: Any) -> Any:
        if self._budget is None or self.train_dataset is None:
            return self._wrapped.get_train_dataloader(self)
        rules = self._batching()
        del rules["gradient_accumulation_steps"]
        lengths = weighted(self._lengths(), shares_of(self._cache.lengths))
        sampler = TokenBudgetSampler(lengths, rank=self.args.process_index, **rules)
        return BudgetLoader(
            self.train_dataset,
            batch_sampler=EvenEpochs(sampler),
            collate_fn=replace(self.data_collator, packed=self._packed),
            **{name: getattr(self.args, f"dataloader_{name}") for name in _LOADER_OPTIONS},
        )

    def prediction_step(
        self: Any,
        model: Any,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: Any = None,
    ) -> Any:
        if not prediction_loss_only or self._wrapped.prediction_step is not Trainer.prediction_step:
            return self._wrapped.prediction_step(
                self, model, inputs, prediction_loss_only, ignore_keys
            )
        # The stock step asks for every logit, even for the loss alone.
        inputs = self._prepare_inputs(inputs)
        count = self._get_num_items_in_batch([inputs], self.args.device)
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, inputs, num_items_in_batch=count), None, None

    # Checkpoints

    def save_model(self: Any, output_dir: str | None = None, *arguments: Any, **named: Any) -> None:
        if self.args.should_save:
            model = without_adapters(unwrapped(self.model))
            saving.add_stop_tokens(self._cache, model, self._processor)
            record.write_record(output_dir or self.args.output_dir, self._cache, self._batching())
        self._wrapped.save_model(self, output_dir, *arguments, **named)
        if self.args.should_save and self._processor is not self.processing_class:
            self._processor.save_pretrained(output_dir or self.args.output_dir)

    def _load_from_checkpoint(self: Any, folder: str, model: Any = None) -> None:
        if not self._load_whole(folder):
            self._wrapped._load_from_checkpoint(self, folder, model)

    def _load_best_model(self: Any) -> None:
        if not self._load_whole(self.state.best_model_checkpoint):
            self._wrapped._load_best_model(self)

    def _load_whole(self: Any, folder: str) -> bool:
        """The stock trainer saves some models, such as Qwen2.5-VL, under their older weight names,
        and then loads none of those, with only a warning.
        """
        model = unwrapped(self.model)
        if self._sharded or not Path(folder, "config.json").exists():
            return False
        types = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
        saved = type(model).from_pretrained(folder, dtype=reduce(torch.promote_types, types))
        checks.require_same_tower(self._cache, saved, model)
        model.load_state_dict(saved.state_dict())
        return True

    def train(self: Any, resume_from_checkpoint: Any = None, *arguments: Any, **named: Any) -> Any:
        self._cache, folder = self.train_dataset or self._cache, resume_from_checkpoint
        folder = get_last_checkpoint(self.args.output_dir) if folder is True else folder
        if folder and not self.args.ignore_data_skip:
            self._return_to(record.read_record(folder))
        self._require_one_release()
        if self.is_world_process_zero():
            record.pin_for(self.args.output_dir, self._cache)
        self._set_aside(self.model)
        result = self._wrapped.train(self, resume_from_checkpoint, *arguments, **named)
        bring_back(self.model)
        return result

    def _return_to(self: Any, saved: Mapping[str, Any]) -> None:
        opened, release = self._cache.release, saved["release"]

        def moved(data: Any) -> Any:
            if isinstance(data, Mapping):
                return {name: moved(one) for name, one in data.items()}
            return facts.on_release(data, release) if data and data.release == opened else data

        if opened != release:
            _log.warning("Resuming on the checkpoint's release, %s, and not %s.", release, opened)
            self.train_dataset, self.eval_dataset = map(
                moved, (self.train_dataset, self.eval_dataset)
            )
            newer, self._cache = self._cache, self.train_dataset
            self._require_caches(self.train_dataset, self.eval_dataset)
            if facts.fingerprints(newer) != facts.fingerprints(self._cache):
                raise SettingsError(
                    f"The checkpoint's release has other contracts than {opened}, which this "
                    f'trainer was set up for. Give open_cache release="{release}".'
                )
        record.require_order(saved, self._cache, self._batching())

    def _require_one_release(self: Any) -> None:
        from accelerate.utils import gather_object

        if len(releases := set(gather_object([self._cache.release]))) > 1:
            raise SettingsError(
                f"The ranks have opened releases {' and '.join(sorted(releases))}, as a build "
                "ended meanwhile. Start again, or give open_cache a release."
            )


def _caches(*datasets: Any) -> list[Any]:
    groups = (data.values() if isinstance(data, Mapping) else [data] for data in datasets)
    return [one for group in groups for one in group if one is not None]


class _LengthsOnly:
    """For samplers that would read every sample to learn its length."""

    def __init__(self, lengths: np.ndarray) -> None:
        self._lengths = lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: int) -> dict[str, range]:
        tokens = range(self._lengths[index])
        return defaultdict(lambda: tokens, input_ids=tokens, pixel_values=tokens)


class _BeforeFirstStep(TrainerCallback):
    """By then the model is on its device, in every kind of set-up."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        if not trainer._probed:
            model = trainer.model_wrapped if trainer._sharded else trainer.model
            model.eval()  # DeepSpeed's returns nothing.
            trainer._probe(model)
            trainer._probed = True
