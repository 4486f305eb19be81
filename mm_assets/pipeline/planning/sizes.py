"""Estimates a release's tokens, clips and size on disk. It needs no weights."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mm_assets.conversation import Request
from mm_assets.errors import RowRejected, ShardError
from mm_assets.pipeline.choosing.selection import with_left_out
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.planning.plan import Plan
from mm_assets.pipeline.samples import SampleMaker
from mm_assets.pipeline.steps import encoded_cache, teacher_topk
from mm_assets.sources.facts import PartitionFacts
from mm_assets.sources.validation import ValidRow, validate_rows
from mm_assets.store.formats.features import row_type
from mm_assets.store.formats.tables import read_table

_SAMPLED_ROWS = 16
# An id, a label and a mask, and about as much again for the text in records and tables.
_TOKEN_BYTES = 18


@dataclass(frozen=True)
class Estimate:
    bytes: int = 0
    tokens: int = 0
    videos: int = 0
    """Distinct clips."""
    video_frames: int = 0
    video_tokens: int = 0
    video_bytes: int = 0
    """These three are of those clips: their chosen frames, their positions and their features."""


def estimate(inputs: Inputs, plan: Plan) -> tuple[Estimate, dict[str, str]]:
    """A partition that is not tokenized yet is judged by its config's first with its fields.

    Also gives the faults that it met, by partition, since a build would fail on those.
    """
    costs, total, problems = _Costs(inputs), Counter[str](), dict[str, str]()
    per_row: dict[tuple[str, ...], dict[str, float]] = {}
    for partition in with_left_out(
        inputs, [one.partition for one in plan.planned if not one.problem]
    ):
        if "tokenized_rows" in partition.receipts:
            total.update(costs.of_tokenized(partition))
            continue
        try:
            facts = inputs.source.inspect(partition.key)
            if (shape := (facts.config, *sorted(facts.columns))) not in per_row and facts.rows:
                per_row[shape] = costs.of_a_row(facts)
            own = per_row.get(shape, {})
            total.update({name: round(facts.rows * cost) for name, cost in own.items()})
        except ShardError as error:
            problems[partition.key] = str(error)
    return Estimate(**total), problems


class _Costs:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs, family, settings = inputs, inputs.model.family, inputs.settings
        self._position = sum(
            row_type(output.dtype, output.shape).size * family.rows_for_position(name)
            for name, output in family.stored_outputs().items()
        )
        self._supervised = 6 * settings.teacher_top_k + 2 if settings.teacher_model else 0
        self._supervised += 8 if settings.reference_model else 0
        self._clips: set[str] = set()
        """The keys that have been counted, since partitions share features."""

    def of_tokenized(self, partition: PartitionState) -> Counter[str]:
        store, stage = self._inputs.store, encoded_cache.STAGE
        needed, out = stage.needed(store, partition), list(partition.left_out)
        clips, requests = stage.clips(store, partition)[needed], []
        if clips.any():
            requests = read_table(store, partition.file("requests")).take(needed[clips]).to_pylist()
        found = self._of_clips(map(Request.from_stored, requests))
        size = self._position * stage.rows(store, partition)[needed[~clips]].sum()
        size += self._supervised * np.delete(teacher_topk.STAGE.rows(store, partition), out).sum()
        size += sum(file.size for _, file in partition.files() if file.name.endswith(".parquet"))
        lengths = read_table(store, partition.file("samples"), ["sequence_length"])[0].to_numpy()
        tokens = int(np.delete(lengths, out).sum())
        found.update(bytes=round(size) + partition.file("tokens").size, tokens=tokens)
        return found

    def of_a_row(self, facts: PartitionFacts) -> dict[str, float]:
        """Clips may be few among many rows and yet cost most, so they are counted, not scaled."""
        groups, total = self._rows_by_clips(facts), defaultdict[str, float](float)
        clipped = {row for group in groups for row in group}
        others = [
            n for n in range(facts.first_row, facts.first_row + facts.rows) if n not in clipped
        ]
        spread = groups[:: math.ceil(len(groups) / _SAMPLED_ROWS) or 1]
        for some, rows, clips in (
            (others[:_SAMPLED_ROWS], len(others), len(others)),
            ([group[0] for group in spread], len(clipped), len(groups)),
        ):
            for costs, count in zip(self._of_rows(facts, some), (rows, clips), strict=True):
                for name, cost in costs.items() if some else ():
                    total[name] += cost * count / len(some) / facts.rows
        return total

    def _rows_by_clips(self, facts: PartitionFacts) -> list[list[int]]:
        """The rows that name clips by their paths, with those together that show the same."""
        groups, every = defaultdict(list), range(facts.first_row, facts.first_row + facts.rows)
        for row in self._inputs.source.text_rows(facts, every) if facts.pictures_sha256 else ():
            with suppress(RowRejected):
                clips = (one for one in row.conversation().media if one.kind == "video")
                if shown := tuple((one.content, one.start, one.end) for one in clips):
                    groups[shown].append(row.number)
        return list(groups.values())

    def _of_rows(self, facts: PartitionFacts, numbers: list[int]) -> Iterator[Counter[str]]:
        """What they cost apart from their clips, and then what those cost."""
        maker, source, samples = SampleMaker(self._inputs), self._inputs.source, []
        rows = source.rows(facts, source.overlay_for(facts), numbers) if numbers else ()
        for row in validate_rows(rows, facts, self._inputs.settings):
            with suppress(RowRejected):
                samples += [maker.make(row)] if isinstance(row, ValidRow) else []
        requests = {request.key: request for one in samples for request in one.requests}.values()
        columns = [one.table_row() for one in samples]
        tokens = sum(one["sequence_length"] for one in columns)
        size = self._position * sum(one.positions for one in requests if one.kind != "video")
        size += self._supervised * sum(one["supervised_tokens"] for one in columns)
        yield Counter(bytes=round(size) + _TOKEN_BYTES * tokens, tokens=tokens)
        yield self._of_clips(one for one in requests if one.kind == "video")

    def _of_clips(self, requests: Iterable[Request]) -> Counter[str]:
        found = Counter[str]()
        for one in (one for one in requests if one.key not in self._clips):
            self._clips.add(one.key)
            size, frames = round(self._position * one.positions), len(one.parameters["frames"])
            found.update(videos=1, video_frames=frames, video_tokens=one.positions)
            found.update(video_bytes=size, bytes=size)
        return found
