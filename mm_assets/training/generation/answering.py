"""A model's answers to batches of a cache's prompts, as token ids."""

import logging
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from mm_assets.encoders.forward.arguments import evaluating, is_sharded, unwrapped, without_adapters
from mm_assets.errors import ModelError
from mm_assets.reader import facts
from mm_assets.reader.cache import Cache
from mm_assets.reader.sample import Item
from mm_assets.training.generation.features import generate_ids
from mm_assets.training.generation.prompts import Prompt, last_prompt, left_padded
from mm_assets.training.generation.writing import find_writing

MAX_NEW_TOKENS = 512
"""transformers' own default is 20, which cuts most answers short."""
_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "typical_p"}
_log = logging.getLogger("mm_assets")


class Answering:
    def __init__(self, model: Any, cache: Cache, options: Mapping[str, Any]) -> None:
        """`options` are those of `model.generate`. The caller has compared the model's tower."""
        self._model, self._pad = model, cache.pad_token_id
        inner = without_adapters(unwrapped(model))
        if facts.contracts_of(cache)["encoder"].identity.get("cut") == "tower" and is_sharded(
            inner
        ):
            raise ModelError(
                'With cut = "tower", a sharded model cannot generate from the cache. Save the '
                "model, load it in one process, and give it to generate."
            )
        self._writing = find_writing(cache, inner)
        # A base checkpoint often does not stop at the token with which its template ends a turn.
        own = _listed(inner.generation_config.eos_token_id)
        self._ends = list(dict.fromkeys([*own, self._writing.end_of_turn]))
        self._options = self._completed(options, inner.generation_config)
        self._answered = self._cut_off = self._as_trained = 0

    def prompt(self, sample: Item) -> Prompt:
        prompt = last_prompt(sample, self._writing)
        self._as_trained += prompt.as_trained
        return prompt

    def answers(self, prompts: Sequence[Prompt]) -> list[list[list[int]]]:
        """Each prompt's `num_return_sequences` answers, without the token that stopped them."""
        batch, codes = left_padded(prompts, self._pad)
        with evaluating(self._model):
            output = generate_ids(self._model, batch, codes, **self._options)
        rows = getattr(output, "sequences", output)[:, batch["input_ids"].shape[1] :].tolist()
        answers = [_up_to(row, _listed(self._options["eos_token_id"])) for row in rows]
        # No stop token comes before the padding of an answer that something else has stopped.
        for answer in answers if self._options.keys() & {"tokenizer", "stopping_criteria"} else ():
            while answer[-1:] == [self._options["pad_token_id"]]:
                answer.pop()
        self._answered += len(answers)
        self._cut_off += list(map(len, answers)).count(self._options.get("max_new_tokens", -1))
        each = len(answers) // len(prompts)
        return [answers[start : start + each] for start in range(0, len(answers), each)]

    def reference(self, prompt: Prompt) -> list[int] | None:
        return None if prompt.reference is None else _up_to(prompt.reference, self._ends)

    def text(self, ids: list[int] | None) -> str | None:
        """With its special tokens, since boxes, tool calls and reasoning are made of them."""
        if ids is None:
            return None
        return self._writing.tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()

    def warn(self) -> None:
        if self._cut_off:
            _log.warning(
                "%d of %d answers were cut off at %d tokens. For longer ones, raise "
                "max_new_tokens.",
                *(self._cut_off, self._answered, self._options["max_new_tokens"]),
            )
        if self._as_trained:
            _log.warning(
                "The chat template could not write the last prompt of %d samples by itself, so "
                "the model was given their tokens as in training, up to the last reply.",
                self._as_trained,
            )

    def _completed(self, given: Mapping[str, Any], own: Any) -> dict[str, Any]:
        """`own` is the model's generation config, which decides what is left unsaid."""
        options = dict(given)
        if config := options.pop("generation_config", None):
            for name, value in vars(config).items():
                if value is not None and not name.startswith(("_", "transformers_")):
                    options.setdefault(name, value)
        defaults = {"use_cache": True, "eos_token_id": self._ends, "pad_token_id": self._pad}
        if not options.keys() & _SAMPLING:
            defaults["do_sample"] = False  # Scores should repeat, and many checkpoints sample.
        if options.get("max_length") is None:
            defaults |= {"max_new_tokens": own.max_new_tokens or MAX_NEW_TOKENS, "max_length": None}
        if options.get("stop_strings", own.stop_strings):
            defaults["tokenizer"] = self._writing.tokenizer
        return defaults | options


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(map(int, ids))


def _up_to(ids: list[int], stops: list[int]) -> list[int]:
    return list(takewhile(lambda one: one not in stops, ids))
