"""Held-out rows whose question, or one of its pictures, is also in `train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError
from mm_assets.io.digests import digest_bytes
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.matching.pictures import PictureIndex
from mm_assets.pipeline.matching.prompts import Comparison, Prompts
from mm_assets.pipeline.matching.stored import stored_prompts


@dataclass(frozen=True)
class Leak:
    sample_id: str
    split: str
    image: str | None
    """The key of the row's first such picture. None where the questions match."""
    train_sample_id: str
    """The first row in `train` that has it."""
    train_image: str | None


@dataclass(frozen=True)
class Leaks:
    found: list[Leak]
    unconfirmed: bool
    """Whether near-copies went uncounted, since the source could not be read."""


def find_leaks(inputs: Inputs, partitions: Sequence[tuple[PartitionState, pa.Table]]) -> Leaks:
    """Each partition comes with the `sample_id`, `row` and `split` of its listed samples."""
    parts, held_out, unconfirmed = [], list[tuple[str, str]](), False
    for partition, samples in partitions:
        if len(own := samples.filter(pc.field("split") != "train")):
            parts.append(stored_prompts(inputs, partition, own["row"].to_numpy()))
            held_out += zip(own["sample_id"].to_pylist(), own["split"].to_pylist(), strict=True)
    prompts = Prompts((part, part.rows) for part in parts)
    copies: dict[str, list[str]] = {}
    askers: dict[int, str] = {}

    def in_train(one: tuple[PartitionState, pa.Table]) -> list[Any]:
        nonlocal unconfirmed
        partition, train = one[0], one[1].filter(pc.field("split") == "train")
        if not train.num_rows:
            return [{}, []]
        rows = digest_bytes(train["row"].to_numpy().tobytes())
        key = ["leaks 3", prompts.digest, [partition.file("rows").sha256, rows], sorted(copies)]
        search = partial(_first_copies, inputs, prompts, partition, train)
        firsts = partial(PictureIndex.firsts, settled=copies)
        try:
            return inputs.store.files.memo.remember(key, partial(search, firsts))
        except MMAssetsError:
            unconfirmed = True
            return search(PictureIndex.exact)

    for shown, asked in prompts.search_each(in_train, partitions) if held_out else ():
        copies, askers = shown | copies, dict(asked) | askers
    leaks = []
    for number, (sample, prompt) in enumerate(zip(held_out, prompts.rows, strict=True)):
        if seen := [key for key, pixels in prompt.pictures.items() if pixels in copies]:
            leaks.append(Leak(*sample, seen[0], *copies[prompt.pictures[seen[0]]]))
        elif number in askers:
            leaks.append(Leak(*sample, None, askers[number], None))
    return Leaks(leaks, unconfirmed)


def _first_copies(
    inputs: Inputs,
    prompts: Prompts,
    partition: PartitionState,
    train: pa.Table,
    compare: Comparison,
) -> list[Any]:
    """For held-out pictures, and then for held-out rows, the first sample that repeats each."""
    others = stored_prompts(inputs, partition, train["row"].to_numpy())
    ids = dict(zip(train["row"].to_pylist(), train["sample_id"].to_pylist(), strict=True))
    shown, asked = dict[str, list[str]](), dict[int, str]()
    for row, key, pixels in prompts.picture_copies(others, compare):
        shown.setdefault(pixels, [ids[row], key])
    for row, number in prompts.question_copies(others):
        asked.setdefault(number, ids[row])
    return [shown, list(asked.items())]
