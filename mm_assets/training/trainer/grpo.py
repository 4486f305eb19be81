"""GRPO from a cache of prompts. TRL does all but tokenise prompts and process images."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jinja2 import TemplateError
from torch import nn
from trl import GRPOTrainer, apply_chat_template
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from mm_assets.encoders.forward.arguments import recipe_of, unwrapped, without_adapters
from mm_assets.encoders.forward.recipe import pad_ids
from mm_assets.errors import SettingsError
from mm_assets.reader import facts
from mm_assets.reader.cache import Cache
from mm_assets.reader.sample import Item
from mm_assets.reader.sampling.weights import shares_of
from mm_assets.training.generation.features import generating_from_features
from mm_assets.training.trainer.batches import Collator
from mm_assets.training.trainer.feeding import PIXELS
from mm_assets.training.trainer.trl import TrlFromCache

_NEEDS_PIXELS = "makes its own prompts from text and pixels, and a cache holds tokens and features"
_REFUSED = {
    "use_vllm": "vLLM has not been tested with cached features",
    "use_transformers_continuous_batching": "that way of generating takes no images",
    "tools": f"TRL's loop of tool calls {_NEEDS_PIXELS}",
    "environment_factory": f"an environment {_NEEDS_PIXELS}",
    "rollout_func": f"a rollout {_NEEDS_PIXELS}",
    "tokens_per_batch": "TRL batches by groups of completions",
    "packed": "TRL pads its completions",
    "distill": "no teacher has scored the completions",
}
_REWRITTEN = (
    "Your GRPOTrainer replaces a row's prompt or images, and the model is shown the cache's. Hand "
    "on each row's own prompt, and change it in the build, with system_prompt or prompt_template."
)
_FROM_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_PICTURES = ("image", "images")
_READ_BY_TRL = ("prompt", "completion", *_PICTURES)
_ORDER = ("num_generations", "generation_batch_size", "num_iterations", "shuffle_dataset")


@dataclass(frozen=True, eq=False)
class _Prompt:
    """Hides a sample from the loader, which would move it to the device on every step."""

    item: Item


def _collate(items: Sequence[Item]) -> list[_Prompt]:
    """TRL repeats a prompt for each of its completions, and one copy serves them all."""
    distinct = {item["sample_id"]: _Prompt(item) for item in items}
    return [distinct[item["sample_id"]] for item in items]


class GrpoFromCache(TrlFromCache):
    _example: ClassVar = {"prompt": [{"role": "user", "content": "?"}]}

    def __init__(self: Any, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.log_multimodal = False  # There are no pixels to log.
        self._match_generation()
        for number, reader in enumerate(self.reward_processing_classes):
            if isinstance(self.reward_funcs[number], nn.Module):
                self._require_readable(self.reward_func_names[number], reader)

    def _stock(self) -> Any:
        return GRPOTrainer

    def _construct(self: Any, named: dict[str, Any]) -> None:
        self._require_possible(named)
        self._fields: dict[str, list[str]] = {}
        self._require_fields(named.get("reward_funcs") or [])
        self._has_media = bool(facts.media_counts(self._cache).any())
        super()._construct(named)
        if self.ref_model is not None:
            self._adopt(self.ref_model)

    def _require_possible(self: Any, named: Mapping[str, Any]) -> None:
        args = named.get("args")
        own = {"tokens_per_batch": self._budget, "packed": self._packed, "distill": self._distill}
        for name, why in _REFUSED.items():
            if own.get(name) or named.get(name) or getattr(args, name, None):
                raise SettingsError(f"GRPO from a cache cannot use {name}: {why}. Leave it out.")
        render = facts.contracts_of(self._cache)["tokenizer"].identity["render"]
        asked = getattr(args, "chat_template_kwargs", None) or {}
        if not asked.items() <= render.get("template_variables", {}).items():
            raise SettingsError(
                "The cache's prompts are written already, and without these chat_template_kwargs. "
                f"Build it with template_variables={asked!r}."
            )
        if shares_of(self._cache.lengths):
            raise SettingsError(
                "The release weighs its datasets, and TRL draws each prompt once an epoch. For "
                "GRPO, build it without weights."
            )

    def _require_supported(self: Any) -> None:
        super()._require_supported()
        if self._sharded and self._cut == "tower":
            raise SettingsError(
                'With cut = "tower", GRPO runs the projector before generating, and a sharded one '
                'cannot run there. Leave FSDP and DeepSpeed out, or build with cut = "projector".'
            )

    def _require_samples(self: Any, cache: Cache) -> None:
        if len(answered := np.flatnonzero(~facts.prompts_alone(cache))):
            source = cache[answered[0]]["source"]
            raise SettingsError(
                f"GRPO needs prompts with no reply, and {len(answered):,} of {len(cache):,} "
                f"samples have one, such as {source['shard']}, row {source['row']}. Build with "
                'layout="prompt_only", which keeps a field such as answer for the reward functions.'
            )

    def _require_fields(self: Any, rewards: Any) -> None:
        """A reward function would otherwise fail only after the first completions are made."""
        fields = self._fields_of(self._cache)
        for reward in rewards if isinstance(rewards, list) else [rewards]:
            if isinstance(reward, str | nn.Module):
                continue
            for name, one in inspect.signature(reward).parameters.items():
                is_one = one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
                needed = one.default is one.empty or name in _PICTURES
                if is_one and needed and name not in (*_FROM_TRL, "sample_id", *fields):
                    raise SettingsError(
                        f"The reward function {getattr(reward, '__name__', reward)} takes {name}, "
                        f"and the cache's fields are {', '.join(['sample_id', *fields])}. Keep a "
                        "field with the setting keep_columns, and read a row's images with "
                        "cache.images(cache.by_id(sample_id))."
                    )

    def _require_readable(self: Any, name: str, reader: Any) -> None:
        """Many templates take only strings or only parts, and silently leave out the other."""
        asked, answered = "Why\nso?", "Just\nso."  # A list that is printed whole loses the break.
        prompt = {"role": "user", "content": [{"type": "text", "text": asked}]}
        chat = [_as_in_trl(prompt, self._has_media), {"role": "assistant", "content": answered}]
        try:
            written = apply_chat_template({"messages": chat}, reader, **self.chat_template_kwargs)
            if asked in written["text"] and answered in written["text"]:
                return
            fault = f"loses the {'completion' if asked in written['text'] else 'prompt'}"
        except (TemplateError, TypeError, ValueError) as error:
            fault = f"fails ({error})"
        raise SettingsError(
            f"The chat template of the reward model {name} {fault}. TRL gives it a completion as a "
            "string, and a prompt as a list of parts if the data has images or clips. Set a "
            "template that takes both, or call the model from a reward function."
        )

    def _fields_of(self: Any, cache: Cache) -> list[str]:
        if cache.release not in self._fields:
            names = facts.metadata_names(cache)
            self._fields[cache.release] = [name for name in names if name not in _READ_BY_TRL]
        return self._fields[cache.release]

    def _match_generation(self: Any) -> None:
        """TRL knows neither a clip's placeholder, nor a template that the build chose."""
        model = without_adapters(unwrapped(self.model))
        pads = pad_ids(json.loads(recipe_of(model, self._cache[0])))
        stop = get_chat_template_end_of_turn_token_id(self._processor)
        if stop is not None and stop not in self.eos_token_ids:
            model.generation_config.eos_token_id = self.eos_token_ids = [*self.eos_token_ids, stop]
            if "eos_token_id" not in (self.args.generation_kwargs or {}):
                self.generation_kwargs["eos_token_id"] = self.eos_token_ids
        never = sorted({*(self.generation_kwargs.get("suppress_tokens") or ()), *pads})
        self.generation_kwargs["suppress_tokens"] = never
        self.generation_config.update(**self.generation_kwargs)

    def _collator(self) -> Any:
        return _collate

    def _batching(self: Any) -> dict[str, Any]:
        return super()._batching() | {name: getattr(self.args, name) for name in _ORDER}

    def _generate_and_score_completions(self: Any, inputs: Sequence[_Prompt]) -> Any:
        self._asked = [one.item for one in inputs]
        # As in a `Dataset`, a row has every field, and None for one that it lacks.
        own = (name for item in self._asked for name in item["metadata"])
        fields = dict.fromkeys([*self._fields_of(self._cache), *own])
        rows = [
            {"sample_id": item["sample_id"]}
            | {name: item["metadata"].get(name) for name in fields if name not in _READ_BY_TRL}
            | {"prompt": _prompt_of(item, self._has_media)}
            for item in self._asked
        ]
        self._handed = list(zip((row["prompt"] for row in rows), self._asked, strict=True))
        return self._wrapped._generate_and_score_completions(self, rows)


class CachedPrompts:
    """Comes just before TRL's class. Where TRL carries a row's images, it carries its sample."""

    def _weigh_tokens(self) -> None:
        """TRL's `loss_type` does."""

    def _generate_and_score_completions(self: Any, inputs: Any) -> Any:
        """A subclass may have reordered the rows, and many samples have the same words."""
        items = {id(prompt): item for prompt, item in self._handed}
        if any(id(row["prompt"]) not in items or row.keys() & _PICTURES for row in inputs):
            raise SettingsError(_REWRITTEN)
        self._asked = [items[id(row["prompt"])] for row in inputs]
        return GRPOTrainer._generate_and_score_completions(self, inputs)

    def _tokenize_prompts(self: Any, prompts: list) -> tuple[list[list[int]], list[list[Item]]]:
        if prompts != [_prompt_of(item, self._has_media) for item in self._asked]:
            raise SettingsError(_REWRITTEN)
        return [item["input_ids"].tolist() for item in self._asked], [[i] for i in self._asked]

    def _get_image_inputs(self: Any, images: list[list[Item]], input_ids: Any) -> dict[str, Any]:
        return {PIXELS: Collator(self._cache.pad_token_id)([item for (item,) in images])[PIXELS]}

    def _generate_single_turn(self: Any, *arguments: Any, **named: Any) -> Any:
        with generating_from_features(self.model):
            return GRPOTrainer._generate_single_turn(self, *arguments, **named)


def _prompt_of(item: Item, in_parts: bool) -> list[dict[str, Any]]:
    return [_as_in_trl(message, in_parts) for message in item["messages"]]


def _as_in_trl(message: Mapping[str, Any], in_parts: bool) -> dict[str, Any]:
    """TRL leaves the content a string only in data that has no images."""
    parts = [{k: v for k, v in part.items() if k != "index"} for part in message["content"]]
    in_parts = in_parts or any("text" not in part for part in parts)
    return {**message, "content": parts if in_parts else "".join(p["text"] for p in parts)}
