"""Every row of a subject, as a sample, a reject or a left-out row, and which may not be shown."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.lineage.leaks import Leaks, find_leaks
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.places import RowPlaces
from mm_assets.report.census import take_census
from mm_assets.report.subject import Subject
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import rows_of
from mm_assets.store.formats.digests import as_digests
from mm_assets.store.formats.tables import REJECTS, read_table
from mm_assets.threads import core_count, map_ahead, once

Kind = Literal["samples", "rejects", "left-out"]
KINDS: tuple[Kind, ...] = ("samples", "rejects", "left-out")
T = TypeVar("T")


class Listing:
    """Source rows are counted through all shards, so that any set of them is one array of flags.

    A row's *position* is that count, and its *number* is its place in the table of its kind.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject, self.partitions = subject, subject.validated
        self.places = RowPlaces.in_work(subject.inputs, self.partitions)
        facts = [partition.facts for partition in self.partitions]
        in_order = sorted(facts, key=lambda one: (one.path, one.first_row))
        lengths = {one.path: one.first_row + one.rows for one in in_order}
        *starts, self.size = np.cumsum([0, *lengths.values()]).tolist()
        self._paths, self._shard_starts = pa.array(lengths, pa.string()), np.array(starts)
        by_path = dict(zip(lengths, starts, strict=True))
        self.starts = np.array([by_path[one.path] for one in facts])
        """For each partition, the position of its shard's row 0."""
        self.spans = [
            slice(start + one.first_row, start + one.first_row + one.rows)
            for start, one in zip(self.starts.tolist(), facts, strict=True)
        ]
        self.census = take_census(subject)
        rejects = pa.concat_tables([REJECTS.empty_table(), *self.each(self._rejects)])
        self.tables: dict[Kind, pa.Table] = {
            "samples": self.census.total.samples,
            "rejects": rejects.sort_by([("shard", "ascending"), ("row", "ascending")]),
            "left-out": self.census.left_out,
        }
        self.positions = {kind: self._positions(table) for kind, table in self.tables.items()}
        self.excluded, self.hidden = self._unseen()
        """Nothing of a hidden row's text is shown. It is excluded, or cannot be shown not to be."""
        self.hidden_samples = int(self.hidden[self.positions["samples"]].sum())
        self.found_leaks: Leaks | None = None

    def each(
        self, function: Callable[[int], T], partitions: Iterable[int] | None = None
    ) -> Iterator[T]:
        numbers = range(len(self.partitions)) if partitions is None else partitions
        return map_ahead(function, numbers, core_count(), 2 * core_count())

    def partition_at(self, position: int) -> int:
        return next(n for n, span in enumerate(self.spans) if span.start <= position < span.stop)

    def flags(self, positions: Iterable[np.ndarray | slice]) -> np.ndarray:
        found = np.zeros(self.size, np.bool_)
        for some in positions:
            found[some] = True
        return found

    def facts(self, kind: Kind, numbers: Iterable[int]) -> list[dict[str, Any]]:
        """Rows of that kind's table, without a detail that could quote what is excluded."""
        found = []
        for number in numbers:
            (row,) = self.tables[kind].slice(number, 1).to_pylist()
            if self.excluded[self.positions[kind][number]] and row.get("reason") != "excluded":
                row["detail"] = "It has been excluded since."
            found.append(row)
        return found

    def numbers_of(self, kind: Kind, ids: Sequence[str]) -> np.ndarray:
        """-1 for an id that is of another kind, or of none."""
        own, wanted = self.tables[kind]["sample_id"], pa.array(ids, pa.string())
        numbers = np.flatnonzero(pc.is_in(own, wanted).to_numpy(zero_copy_only=False))
        places = pc.index_in(wanted, own.take(numbers)).fill_null(-1).to_numpy()
        return np.append(numbers, -1)[places]

    @once
    def leaks(self) -> Leaks:
        """Among the samples that are not hidden."""
        samples, partitions = self.tables["samples"], self.subject.partitions
        if self.hidden_samples:
            samples = samples.filter(~self.hidden[self.positions["samples"]])
        edges = samples["partition"].to_numpy().searchsorted(range(len(partitions) + 1))
        own = [(one, samples[edges[n] : edges[n + 1]]) for n, one in enumerate(partitions)]
        self.found_leaks = find_leaks(self.subject.inputs, own)
        return self.found_leaks

    def copies(self, partition: PartitionState, row: int) -> np.ndarray:
        """The numbers of the samples that `drop_duplicates` takes for the same as this row."""
        if not self.census.duplicates:
            return np.empty(0, np.int64)
        columns = ["row", "content_id", "supervised_tokens"]
        table = read_table(self.subject.store, partition.file("samples"), columns)
        (own,) = table.slice(index := pc.index(table["row"], row).as_py(), 1).to_pylist()
        numbers = np.flatnonzero(
            self._contents() == np.frombuffer(bytes.fromhex(own["content_id"][:16]), "S8")
        )
        numbers = numbers[~self.hidden[self.positions["samples"][numbers]]]
        if own["supervised_tokens"]:
            return numbers
        return self._with_metadata(numbers, self._metadata(partition)[index])

    def _with_metadata(self, numbers: np.ndarray, metadata: pa.Scalar) -> np.ndarray:
        """A prompt with no reply is scored by its metadata, so a copy has that too."""
        samples, same = self.tables["samples"], np.zeros(len(numbers), np.bool_)
        parts, indexes = (samples[name].to_numpy()[numbers] for name in ("partition", "index"))
        for part in np.unique(parts).tolist():
            theirs = self._metadata(self.subject.partitions[part]).take(indexes[parts == part])
            same[parts == part] = pc.equal(theirs, metadata).to_numpy()
        return numbers[same]

    def _metadata(self, partition: PartitionState) -> pa.ChunkedArray:
        return read_table(self.subject.store, partition.file("samples"), ["metadata"])[0]

    @once
    def _contents(self) -> np.ndarray:
        subject, samples = self.subject, self.tables["samples"]
        if subject.provenance:
            listed = Contents(subject.store, subject.provenance.release).manifest(["content_id"])
            return as_digests(listed[0], np.dtype("S8"))
        tables = [
            read_table(subject.store, partition.file("samples"), ["content_id"])
            for partition in subject.partitions
        ]
        starts = np.cumsum([0, *map(len, tables)])[samples["partition"].to_numpy()]
        every = as_digests(pa.concat_tables(tables)[0], np.dtype("S8"))
        return every[starts + samples["index"].to_numpy()]

    def _rejects(self, number: int) -> pa.Table:
        receipts = self.partitions[number].receipts.values()
        files = (
            file
            for receipt in receipts
            for name, file in receipt.outputs.items()
            if name.endswith("_rejects") and receipt.summary["rejected"]
        )
        tables = (read_table(self.subject.store, file).cast(REJECTS) for file in files)
        return pa.concat_tables([REJECTS.empty_table(), *tables])

    def _positions(self, table: pa.Table) -> np.ndarray:
        if "partition" in table.column_names:
            starts = self.starts[table["partition"].to_numpy()]
        else:
            starts = self._shard_starts[pc.index_in(table["shard"], self._paths).to_numpy()]
        return starts + table["row"].to_numpy()

    def _unseen(self) -> tuple[np.ndarray, np.ndarray]:
        is_excluded = pc.equal(self.tables["left-out"]["reason"], "excluded")
        excluded = self.flags([self.positions["left-out"][is_excluded.to_numpy()]])
        doubtful = self.flags([])
        if signs := self.subject.inputs.exclusions.by_sign().keys():
            for start, partition in zip(self.starts, self.partitions, strict=True):
                excluded[start + np.fromiter(self.subject.excluded(partition), int)] = True
                for row, (lost, own) in self._reject_signs(partition).items():
                    excluded[start + row] |= not signs.isdisjoint(own)
                    doubtful[start + row] |= lost
        return excluded, excluded | doubtful

    def _reject_signs(self, partition: PartitionState) -> dict[int, tuple[bool, list[str]]]:
        """For each row that validation rejected: whether a digest is lost, and the others."""
        store, receipt = self.subject.store, partition.receipts["validated_rows"]
        if not receipt.summary["rejected"]:
            return {}
        rows = read_table(store, receipt.outputs["row_rejects"], ["row"])[0].to_pylist()
        signed = rows_of(store, receipt.outputs, "reject_signs")
        unknown: dict[int, tuple[bool, list[str]]] = {row: (True, []) for row in rows}
        return unknown | {one["row"]: (one["lost"], one["signs"]) for one in signed}
