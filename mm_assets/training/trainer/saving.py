"""What a tuned model needs beside its weights, to be prompted and to stop as it was taught."""

from contextlib import suppress
from typing import Any

from transformers import AutoProcessor

from mm_assets.conversation import IGNORED
from mm_assets.errors import ModelError
from mm_assets.reader.cache import Cache
from mm_assets.reader.facts import contracts_of
from mm_assets.training.processor import match_processor

_SAMPLES = 8
"""A template has few tokens that end a turn."""


def processor_for(cache: Cache, model: Any, given: Any) -> Any:
    """The processor to save: the `given` one, or else the model's own, with any given tokenizer."""
    if hasattr(given, "image_processor"):
        return match_processor(given, cache)
    if given is not None:
        cache.verify(tokenizer=given)
    origin = model.name_or_path
    for place in filter(None, (origin, contracts_of(cache)["tokenizer"].details["model"])):
        with suppress(OSError, ValueError):
            processor = AutoProcessor.from_pretrained(place, trust_remote_code=False)
            if hasattr(processor, "image_processor"):
                break
    else:
        raise ModelError(
            f"{origin or 'The model'} has no processor, and one must be saved with the tuned model "
            "to resize pictures and write prompts as the cache did. Give one as processing_class."
        )
    processor.tokenizer = processor.tokenizer if given is None else given
    return match_processor(processor, cache)


def add_stop_tokens(cache: Cache, model: Any, processor: Any) -> None:
    """A base checkpoint often does not stop at the token with which its template ends a turn."""
    listed = model.generation_config.eos_token_id
    stops = [listed] if isinstance(listed, int) else list(listed or ())
    added = processor.tokenizer.added_tokens_decoder
    for index in range(min(len(cache), _SAMPLES)):
        labels = cache[index]["labels"]
        last = next(reversed(labels[labels != IGNORED].tolist()), None)
        # Older stores may end a reply in an ordinary word.
        ends_turns = last in added and added[last].content in str(processor.chat_template)
        if ends_turns and last not in stops:
            model.generation_config.eos_token_id = stops = [*stops, last]
