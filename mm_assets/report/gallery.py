"""Chooses a few samples, and reads each as the model sees it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.report import transcript
from mm_assets.report.census import Census
from mm_assets.report.pictures import Figure, figures
from mm_assets.report.subject import Subject
from mm_assets.sources.rows import Row
from mm_assets.store.formats.tokens import Tokens

if TYPE_CHECKING:
    from mm_assets.chat.vocabulary import Vocabulary

_PICTURE_BYTES = 8_000_000


@dataclass(frozen=True)
class Scope:
    """How much of the source a report may read."""

    samples: int
    most_samples: int
    """With more configs than `samples`, each gets one, up to this many."""
    pictures: int
    """For each sample."""
    rejects_per_reason: int
    first_rows: bool
    """Keeps to the start of shards, since a row is reached by reading through its row group."""


@dataclass(frozen=True)
class Card:
    facts: Mapping[str, Any]
    """The sample's row of the census."""
    partition: PartitionState
    longest: bool
    question: str
    turns: Sequence[Sequence[transcript.Passage]]
    rejected: Sequence[Sequence[transcript.Passage]]
    """The other reply of a preference pair."""
    strip: Sequence[transcript.Stretch]
    figures: Mapping[int, Figure]


@dataclass(frozen=True)
class Gallery:
    cards: Sequence[Card]
    model_problem: str | None
    source_problem: str | None


def make_gallery(subject: Subject, census: Census, scope: Scope, asked: pa.Table | None) -> Gallery:
    """`asked` are the samples that fit the user's choice, if there is one."""
    if asked is not None:
        chosen = asked[: scope.samples].to_pylist()
    else:
        chosen = _choose(subject, census, scope) if census.total.rows else []
    chosen = [
        f for f in chosen if f["row"] not in subject.excluded(subject.partitions[f["partition"]])
    ]
    if not chosen:
        return Gallery([], None, None)
    vocabulary, model_problem = subject.vocabulary()
    by_partition = defaultdict(list)
    for facts in chosen:
        by_partition[facts["partition"]].append(facts)
    cards, source_problem = {}, None
    for number, samples in by_partition.items():
        partition = subject.partitions[number]
        tokens = subject.tokens(partition)
        try:
            wanted = [facts["row"] for facts in samples]
            rows = {r.number: r for r in partition.rows(subject.inputs.source, wanted)}
        except MMAssetsError:
            rows, source_problem = {}, source_problem or partition.shard.path
        reader = _Reader(subject, tokens, vocabulary, scope, _PICTURE_BYTES // len(chosen))
        for facts in samples:
            longest = facts["sequence_length"] == census.total.longest
            cards[facts["sample_id"]] = reader.card(facts, rows.get(facts["row"]), longest)
    return Gallery([cards[facts["sample_id"]] for facts in chosen], model_problem, source_problem)


def _choose(subject: Subject, census: Census, scope: Scope) -> list[dict[str, Any]]:
    """Configs take turns. A sample id is a hash, so the lowest are a draw that outlasts rebuilds.

    Each config's samples come from one shard, which spares a remote source and a remote store.
    """
    samples = census.samples
    edges = np.searchsorted(samples["partition"], range(len(subject.partitions) + 1)).tolist()
    ids = {n: samples["sample_id"][a:b] for n, (a, b) in enumerate(pairwise(edges)) if a < b}
    drawn: dict[str, list[int]] = {}
    for number in ids if scope.first_rows else sorted(ids, key=lambda n: pc.min(ids[n]).as_py()):
        config = subject.partitions[number].shard.config
        if config not in drawn and len(drawn) < scope.most_samples:
            own = ids[number]
            order = np.arange(len(own)) if scope.first_rows else pc.sort_indices(own).to_numpy()
            drawn[config] = [edges[number] + n for n in order[: scope.samples].tolist()]
    turns = zip_longest(*(drawn[config] for config in sorted(drawn)))
    places = [place for turn in turns for place in turn if place is not None]
    places = places[: max(scope.samples, len(drawn))]
    if not scope.first_rows:
        places.append(int(samples["sequence_length"].to_numpy().argmax()))
    return [samples.slice(place, 1).to_pylist()[0] for place in dict.fromkeys(places)]


@dataclass(frozen=True)
class _Reader:
    subject: Subject
    tokens: Tokens
    vocabulary: "Vocabulary | None"
    scope: Scope
    picture_bytes: int

    def card(self, facts: Mapping[str, Any], row: Row | None, longest: bool) -> Card:
        tokens, index = self.tokens, facts["index"]
        (span, _), record = tokens.spans(index), tokens.record(index)
        chosen, rejected = transcript.read(tokens, index, self.vocabulary)
        turns = transcript.in_passages(chosen)
        pieces = (piece for turn in turns for passage in turn for piece in passage)
        shown = [piece.image for piece in pieces if piece.image is not None]
        first = next(message for message in record["messages"] if message["role"] == "user")
        asked = (part.get("text", "")[:200] for part in first["content"])
        pads = (
            tokens.input_ids[span]
            == self.subject.contracts["tokenizer"].identity["special_tokens"]["image_pad"]
        )
        return Card(
            facts=facts,
            partition=self.subject.partitions[facts["partition"]],
            longest=longest,
            question=" ".join(asked)[:200],
            turns=turns,
            rejected=transcript.in_passages(rejected),
            strip=transcript.strip(pads, tokens.generated_mask[span], tokens.labels[span]),
            figures=figures(record, row, shown, self.scope.pictures, self.picture_bytes),
        )
