"""Chooses a few samples, and reads each as the model sees it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest
from operator import call
from typing import TYPE_CHECKING

import numpy as np

from mm_assets.report import transcript
from mm_assets.report.census import Census
from mm_assets.report.entries import Entry
from mm_assets.report.pictures import Budget, Figure, Shown, figures
from mm_assets.report.strip import Stretch, strip
from mm_assets.report.subject import Subject
from mm_assets.sources.rows import Row
from mm_assets.store.formats.digests import as_digests
from mm_assets.store.formats.tokens import Tokens
from mm_assets.threads import core_count, map_ahead

if TYPE_CHECKING:
    from mm_assets.chat.vocabulary import Vocabulary

_PICTURE_BYTES, _WHOLE_BYTES = 8_000_000, 64_000_000
_MOST_THREADS = 4
_IN_A_FILE, _WHOLE = Shown(media=24, frames=64), Shown(media=sys.maxsize, frames=sys.maxsize)


@dataclass(frozen=True)
class Card:
    turns: Sequence[Sequence[transcript.Passage]]
    rejected: Sequence[Sequence[transcript.Passage]]
    """The other reply of a preference pair."""
    strip: Sequence[Stretch]
    figures: Mapping[int, Figure]


@dataclass(frozen=True)
class Gallery:
    cards: Sequence[tuple[Entry, Card]]
    model_problem: str | None
    source_problem: str | None


def draw_samples(census: Census, among: np.ndarray, count: int, most_configs: int) -> list[int]:
    """Configs take turns, and each gets one even past `count`. The longest sample comes last.

    A sample id is a hash, so the lowest are a draw that outlasts rebuilds.
    """
    samples = census.total.samples
    ids = as_digests(samples["sample_id"], np.dtype("S8")).view(">u8")[among]
    partitions = samples["partition"].to_numpy()[among]
    lowest = []
    for config in islice((config for config in census.configs if config.rows), most_configs):
        own = np.flatnonzero(np.isin(partitions, config.samples["partition"].unique()))
        lowest.append(among[own[ids[own].argsort()[:count]]].tolist())
    turns = (one for turn in zip_longest(*lowest) for one in turn if one is not None)
    drawn = list(islice(turns, max(count, len(lowest))))
    if len(among):
        drawn.append(int(among[samples["sequence_length"].to_numpy()[among].argmax()]))
    return list(dict.fromkeys(drawn))


def make_gallery(
    subject: Subject, chosen: Sequence[Entry], sought: str | None, whole: bool = False
) -> Gallery:
    """Each entry's facts have its `index` among its partition's samples."""
    vocabulary, model_problem = subject.vocabulary() if chosen else (None, None)
    readers, source_problem = {}, None
    for partition in {entry.partition.key: entry.partition for entry in chosen}.values():
        own = [entry for entry in chosen if entry.partition.key == partition.key]
        tokens, rows = subject.tokens(partition), subject.rows(partition, [one.row for one in own])
        if len(rows) < len(own):
            source_problem = source_problem or partition.shard.path
        for entry in own:
            budget = Budget((_WHOLE_BYTES if whole else _PICTURE_BYTES) // len(chosen))
            index, row = entry.facts["index"], rows.get(entry.row)
            readers[entry.sample_id] = partial(
                _read_card, tokens, index, vocabulary, row, budget, sought, whole
            )
    # Most of a card's time goes in compressing its pictures, for which Pillow frees the GIL.
    made = map_ahead(call, readers.values(), min(core_count(), _MOST_THREADS), len(readers))
    cards = dict(zip(readers, made, strict=True))
    return Gallery([(one, cards[one.sample_id]) for one in chosen], model_problem, source_problem)


def _read_card(
    tokens: Tokens,
    index: int,
    vocabulary: "Vocabulary | None",
    row: Row | None,
    budget: Budget,
    sought: str | None,
    whole: bool,
) -> Card:
    record, sides = tokens.record(index), transcript.read(tokens, index, vocabulary)
    turns, rejected = (transcript.in_passages(side, sought, whole) for side in sides)
    pieces = (piece for turn in turns for passage in turn for piece in passage)
    shown = [piece.image for piece in pieces if piece.image is not None]
    pictures = figures(record, row, shown, _WHOLE if whole else _IN_A_FILE, budget)
    labels = tokens.labels[tokens.spans(index)[0]]
    return Card(turns, rejected, strip(record, labels), pictures)
