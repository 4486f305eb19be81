"""Which rows a user has asked the report to show."""

import json
from dataclasses import astuple, dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import SettingsError
from mm_assets.report.subject import Subject
from mm_assets.sources.identity import dataset_of
from mm_assets.store.formats.tables import SPLITS, stream_rows
from mm_assets.wording import some


@dataclass(frozen=True)
class Choice:
    """A row must fit all that is given."""

    dataset: str | None = None
    split: str | None = None
    ids: tuple[str, ...] = ()
    text: str | None = None
    shard: str | None = None
    row: int | None = None
    count: int | None = None

    def __bool__(self) -> bool:
        return any(value not in (None, ()) for value in astuple(self)[:-1])

    def __str__(self) -> str:
        given = vars(self) | {"ids": " or ".join(self.ids) or None, "count": None}
        return ", ".join(f"{name} {value!r}" for name, value in given.items() if value is not None)

    def require_known(self, subject: Subject) -> None:
        shards = [partition.shard for partition in subject.partitions]
        for name, known in (
            ("dataset", sorted({shard.dataset for shard in shards})),
            ("split", SPLITS),
            ("shard", list(dict.fromkeys(shard.path for shard in shards))),
        ):
            if getattr(self, name) not in (None, *known):
                raise SettingsError(
                    f"There is no {name} {getattr(self, name)!r}, only {some(known, 10)}."
                )

    def of_samples(self, subject: Subject, samples: pa.Table) -> pa.Table:
        """`samples` is the census's."""
        paths = pa.array([partition.shard.path for partition in subject.partitions])
        shards = pa.DictionaryArray.from_arrays(samples["partition"].combine_chunks(), paths)
        samples = self._by_place(subject, samples.append_column("shard", shards))
        if self.split:
            samples = samples.filter(pc.field("split") == self.split)
        if not self.text:
            return samples
        keep, partitions = np.zeros(samples.num_rows, np.bool_), samples["partition"].to_numpy()
        wanted = " ".join(self.text.casefold().split())
        numbers, edges = samples["row"].to_numpy(), partitions.searchsorted(range(len(paths) + 1))
        for number in np.flatnonzero(np.diff(edges)).tolist():
            file = subject.partitions[number].file("rows")
            rows = stream_rows(subject.store, file, ["row", "conversation"])
            saying = [row["row"] for row in rows if wanted in _said(row["conversation"])]
            span = slice(*edges[number : number + 2])
            keep[span] = np.isin(numbers[span], saying)
        return samples.filter(keep)

    def of_absent(self, subject: Subject, rows: pa.Table) -> pa.Table:
        """Of rejected or left-out rows, which have no split, and may have no stored text."""
        return rows[:0] if self.split or self.text else self._by_place(subject, rows)

    def _by_place(self, subject: Subject, rows: pa.Table) -> pa.Table:
        datasets = {partition.shard.dataset for partition in subject.partitions}
        if self.dataset:
            paths = rows["shard"].unique().to_pylist()
            own = [path for path in paths if dataset_of(path, datasets) == self.dataset]
            rows = rows.filter(pc.is_in(rows["shard"], pa.array(own, pa.string())))
        if self.shard is not None:
            rows = rows.filter(pc.field("shard") == self.shard)
        if self.row is not None:
            rows = rows.filter(pc.field("row") == self.row)
        if self.ids:
            starts = (pc.starts_with(rows["sample_id"], one.strip().lower()) for one in self.ids)
            rows = rows.filter(reduce(pc.or_, starts))
        return rows


def _said(conversation: str) -> str:
    whole = json.loads(conversation)
    messages = [*whole["messages"], *whole["rejected_messages"]]
    texts = (part.get("text", "") for message in messages for part in message["content"])
    return " ".join(" ".join(texts).casefold().split())
