"""Chooses a few samples, and reads each as the model sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest
from operator import call
from typing import TYPE_CHECKING, Any

import pyarrow.compute as pc

from mm_assets.report import transcript
from mm_assets.report.census import Census
from mm_assets.report.pictures import Address, Budget, Figure, Shown, figures
from mm_assets.report.strip import Stretch, strip
from mm_assets.report.subject import Subject
from mm_assets.sources.rows import Row
from mm_assets.store.formats.tokens import Tokens
from mm_assets.threads import core_count, map_ahead

if TYPE_CHECKING:
    from mm_assets.chat.vocabulary import Vocabulary

_PICTURE_BYTES = 8_000_000
_MOST_THREADS = 4

Sample = Mapping[str, Any]
"""A row of the census's samples."""


@dataclass(frozen=True)
class Card:
    question: str
    turns: Sequence[Sequence[transcript.Passage]]
    rejected: Sequence[Sequence[transcript.Passage]]
    """The other reply of a preference pair."""
    strip: Sequence[Stretch]
    figures: Mapping[int, Figure]


@dataclass(frozen=True)
class Gallery:
    cards: Sequence[tuple[Sample, Card]]
    model_problem: str | None
    source_problem: str | None


def draw_samples(census: Census, count: int, most_configs: int) -> list[Sample]:
    """Configs take turns, and each gets one even past `count`. The longest sample comes last.

    A sample id is a hash, so the lowest are a draw that outlasts rebuilds.
    """
    tables = islice((config.samples for config in census.configs if config.rows), most_configs)
    lowest = [
        [own.slice(n, 1) for n in pc.bottom_k_unstable(own["sample_id"], count).to_pylist()]
        for own in tables
    ]
    drawn = [one for turn in zip_longest(*lowest) for one in turn if one][: max(count, len(lowest))]
    if everything := census.total.samples:
        drawn.append(everything.slice(everything["sequence_length"].to_numpy().argmax(), 1))
    return list({row["sample_id"]: row for one in drawn for row in one.to_pylist()}.values())


def make_gallery(subject: Subject, chosen: Sequence[Sample], most: Shown) -> Gallery:
    vocabulary, model_problem = subject.vocabulary() if chosen else (None, None)
    readers, source_problem = {}, None
    for number in sorted({sample["partition"] for sample in chosen}):
        partition = subject.partitions[number]
        tokens, hidden = subject.tokens(partition), subject.excluded(partition)
        own = [one for one in chosen if one["partition"] == number and one["row"] not in hidden]
        rows = subject.rows(partition, [sample["row"] for sample in own])
        if len(rows) < len(own):
            source_problem = source_problem or partition.shard.path
        for sample in own:
            row, budget = rows.get(sample["row"]), Budget(_PICTURE_BYTES // len(chosen))
            readers[sample["sample_id"]] = partial(
                read_card, tokens, sample["index"], vocabulary, row, most, budget.data_url
            )
    # Most of a card's time goes in compressing its pictures, for which Pillow frees the GIL.
    made = map_ahead(call, readers.values(), min(core_count(), _MOST_THREADS), len(readers))
    cards = dict(zip(readers, made, strict=True))
    shown = [(one, cards[one["sample_id"]]) for one in chosen if one["sample_id"] in cards]
    return Gallery(shown, model_problem, source_problem)


def read_card(
    tokens: Tokens,
    index: int,
    vocabulary: "Vocabulary | None",
    row: Row | None,
    most: Shown,
    address: Address,
) -> Card:
    record = tokens.record(index)
    turns, rejected = map(transcript.in_passages, transcript.read(tokens, index, vocabulary))
    pieces = (piece for turn in turns for passage in turn for piece in passage)
    shown = [piece.image for piece in pieces if piece.image is not None]
    first = next(message for message in record["messages"] if message["role"] == "user")
    question = " ".join(part.get("text", "")[:200] for part in first["content"])[:200]
    pictures = figures(record, row, shown, most, address)
    labels = tokens.labels[tokens.spans(index)[0]]
    return Card(question, turns, rejected, strip(record, labels), pictures)
