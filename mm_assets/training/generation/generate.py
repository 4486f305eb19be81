"""`generate`: a table of a model's answers to a cache, beside the references."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from mm_assets.encoders.interface import UNIAR
from mm_assets.errors import ModelError, SettingsError
from mm_assets.libraries import require_library
from mm_assets.reader import facts
from mm_assets.reader.cache import Cache

COLUMNS = ["sample_id", "generated", "reference", "metadata"]


def generate(
    model: Any, cache: Cache, batch_size: int = 8, **generate_options: Any
) -> pd.DataFrame:
    """Answers each sample's last prompt from the cached features, and so runs no vision tower.

    The table has `sample_id`, `generated`, `reference` and `metadata`, in the cache's order, with
    a row for each of a sample's `num_return_sequences` answers. `generate_options` go to
    `model.generate`. Unless they say otherwise, answers are greedy and at most 512 tokens long.
    """
    _require_usable(model, cache, batch_size)
    from transformers.utils.logging import tqdm

    from mm_assets.training.generation.answering import Answering

    answering = Answering(model, cache, generate_options)
    rows: list[list[tuple]] = [[] for _ in range(len(cache))]
    # The longest go first, so that a batch that is too large fails at once.
    order = np.argsort(-cache.lengths, kind="stable").tolist()
    with tqdm(total=len(order), desc="Generating", unit="sample") as bar:
        for start in range(0, len(order), batch_size):
            indexes = order[start : start + batch_size]
            prompts = [answering.prompt(cache[index]) for index in indexes]
            answers = answering.answers(prompts)
            for index, prompt, own in zip(indexes, prompts, answers, strict=True):
                item, reference = prompt.item, answering.text(answering.reference(prompt))
                rows[index] = [
                    (item["sample_id"], answering.text(ids), reference, item["metadata"])
                    for ids in own
                ]
            bar.update(len(indexes))
    answering.warn()
    return pd.DataFrame([row for own in rows for row in own], columns=COLUMNS)


def _require_usable(model: Any, cache: Any, batch_size: Any) -> None:
    if not isinstance(cache, Cache):
        raise SettingsError(
            f"generate takes what open_cache returns, and not a {type(cache).__name__}. Give it "
            'open_cache(store, split="test"), or a select of that.'
        )
    cache.require_split()
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise SettingsError(f"batch_size is a number of samples from 1 up, and not {batch_size!r}.")
    if facts.contracts_of(cache)["encoder"].identity["family"] == UNIAR:
        raise ModelError(
            "UniAR cannot generate from a cache, since it takes cached codes only in its training "
            "forward. Give cache.images(sample) to UniAR's own inference code."
        )
    require_library("transformers", "5.27", "generate")
    if not isinstance(model, torch.nn.Module):
        raise ModelError(
            f"generate takes a loaded model, and not a {type(model).__name__}. Give it "
            "trainer.model, or what AutoModelForImageTextToText.from_pretrained returns."
        )
    cache.verify(model=model)
