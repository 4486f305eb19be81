"""A release's samples and manifest with every column of the newest format, whichever it is in."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.store.formats import index
from mm_assets.store.formats.tables import (
    MANIFEST,
    REJECTS,
    read_table,
    split_codes,
    split_names,
    stream_tables,
)
from mm_assets.store.formats.tokens import Tokens
from mm_assets.store.records import FileRef
from mm_assets.store.releases import Partition, Provenance, read_provenance, read_release
from mm_assets.store.store import Store
from mm_assets.store.upgrade.format_1 import with_later_columns
from mm_assets.store.upgrade.tables import NO_CLIPS

Listed = list[tuple[np.ndarray, np.ndarray]]
"""For each partition, the indexes of its listed samples, and the codes of their splits."""


class Contents:
    def __init__(self, store: Store, release_id: str) -> None:
        self.store = store
        self.release = read_release(store, release_id)

    @cached_property
    def provenance(self) -> Provenance:
        return read_provenance(self.store, self.release.id)

    def tokens(self, partition: Partition) -> Tokens:
        path = self.store.checked(partition.files["tokens"])
        return Tokens(path, self.provenance.contracts["tokenizer"].identity)

    def samples(self, partition: Partition, columns: Sequence[str]) -> pa.Table:
        return self._read("samples", partition.files["samples"], [partition], columns)

    def left_out(self) -> pa.Table:
        """Without an exclusion's reason, which some releases hold, and which may name a person."""
        file = self.release.attachments.get("left_out")
        table = read_table(self.store, file) if file else REJECTS.empty_table()
        bare = pc.replace_substring_regex(table["detail"], r"(?s): .*", "")
        detail = pc.if_else(pc.equal(table["reason"], "excluded"), bare, table["detail"])
        return table.set_column(table.column_names.index("detail"), "detail", detail)

    def index(self) -> index.Index:
        if file := self.release.attachments.get("index"):
            return index.Index.mapped(self.store, file)
        return index.Index.in_memory(self.manifest(index.COLUMNS))

    def places(self) -> Listed:
        manifest = self.manifest(["cache_shard", "cache_index", "split"])
        edges = np.searchsorted(manifest[0], range(1, len(self.release.partitions)))
        columns = manifest[1].to_numpy().astype(np.int32), split_codes(manifest[2])
        return list(zip(*(np.split(column, edges) for column in columns), strict=True))

    def listed(self, columns: Sequence[str]) -> Iterator[tuple[Partition, pa.Table]]:
        """Each partition's samples that are in the manifest, with `split` and `cache_index`."""
        for partition, (indexes, splits) in zip(
            self.release.partitions, self.places(), strict=True
        ):
            table = self.samples(partition, columns).take(indexes)
            table = table.append_column("split", split_names(splits))
            yield partition, table.append_column("cache_index", pa.array(indexes))

    def manifest(self, columns: Sequence[str] = tuple(MANIFEST.names)) -> pa.Table:
        return self._read("manifest", self.release.manifest, self.release.partitions, columns)

    def manifest_pieces(self) -> Iterator[pa.Table]:
        """A partition's rows or so at a time, unless some columns must be worked out."""
        if {*self.release.description.tables["manifest"], *NO_CLIPS} >= {*MANIFEST.names}:
            return stream_tables(self.store, self.release.manifest, MANIFEST.names)
        return iter([self.manifest()])

    def _read(
        self, name: str, file: FileRef, partitions: Sequence[Partition], columns: Sequence[str]
    ) -> pa.Table:
        known = {*self.release.description.tables[name], *NO_CLIPS}
        stored = [one for one in columns if one in known]
        tokens = map(self.tokens, partitions)
        records = (one.record(number) for one in tokens for number in range(len(one)))
        return with_later_columns(read_table(self.store, file, stored), columns, records)
