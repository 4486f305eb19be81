"""The time and memory of `cache.manifest`, on a release of which only the manifest is large.

python -m benchmarks.many_rows.manifest [--rows 20000000]

Each row has digests of its own and three kept fields: an id, a source's name and a score. The frame
is made in a fresh process, and then used as the manual uses it. The rows take 150 B of disk each.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.many_rows import forging
from benchmarks.many_rows.jobs import apart
from mm_assets.store.contents import Contents
from mm_assets.store.formats.digests import as_hex
from mm_assets.store.formats.index import IndexWriter
from mm_assets.store.formats.tables import MANIFEST, TableWriter
from mm_assets.store.releases import publish

_STAGE = "split_manifest"


def _forge(folder: Path, partitions: int) -> None:
    store, random = forging.inputs_of(folder).store, np.random.default_rng(0)
    original = Contents(store, (folder / "original").read_text())
    rows = original.manifest()

    def digests(size: int) -> pa.Array:
        return as_hex(np.frombuffer(random.bytes(len(rows) * size), f"S{size}"))

    with (
        TableWriter(store, _STAGE, MANIFEST) as manifest,
        store.temporary() as path,
        IndexWriter(path) as index,
    ):
        for _ in range(partitions):
            new = {"sample_id": digests(12), "group_id": digests(32), "content_id": digests(32)}
            score = pa.array(random.integers(100, size=len(rows)) / 8).cast(pa.string())
            fields = '{"id": "', digests(6), '", "origin": "coco", "score": ', score, "}"
            new["metadata"] = pc.binary_join_element_wise(*fields, "")
            piece = pa.table(
                [new.get(name, rows[name]) for name in MANIFEST.names], schema=MANIFEST
            )
            manifest.add_table(piece)
            index.add(piece)
        index.finish()
        attachments = {"index": store.keep(_STAGE, path, ".safetensors", index.sha256)}
        files = {"manifest": manifest.keep(), "attachments": attachments, "partial": False}
    release = original.release.model_copy(update=files).identified()
    publish(store, release, original.provenance.model_copy(update={"release": release.id}))


def _read(folder: Path) -> tuple[float, str]:
    from mm_assets import open_cache

    cache, started = open_cache(folder / "store", "train"), time.monotonic()
    frame = cache.manifest
    seconds, objects = time.monotonic() - started, int((frame.dtypes == object).sum())  # noqa: E721
    groups = len(frame.groupby(["config", "split"]).size())
    chosen = len(cache.select(frame["score"] > 10))
    return seconds, (
        f"{len(frame):,} rows of train in {frame.memory_usage().sum() / 1e9:.2f} GB, with "
        f"{objects} columns of Python objects; {groups} groups; {chosen:,} selected by their score"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.many_rows.manifest", description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    count = parser.parse_args().rows
    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
        apart(forging.build_original, folder := Path(scratch))
        _forge(folder, 1)
        _, base, _ = apart(_read, folder)
        print(f"Forged in {apart(_forge, folder, count // forging.ROWS)[0]:.0f} s", flush=True)
        _, peak, (seconds, said) = apart(_read, folder)
    each = (peak - base) / count
    print(f"manifest: {seconds:.0f} s, {peak / 1e9:.2f} GB, {each:.0f} B a row. {said}")


if __name__ == "__main__":
    main()
