"""How long the browser of `mm-assets ui` takes to answer, on a release of a million rows.

One partition of chats in English prose is really built. Each row has an image, and one in a hundred
is rejected. The other partitions are forged from it: each has its own prose, ids and digests, and a
source file that is a link to the first. They are published as a build publishes them, after a
release that lacks the last partition.

Each round starts a new server and asks it over HTTP, with the store's files in the page cache. A
figure is the median over the rounds of the slowest request of its kind. The first search also reads
the rejected rows from the source. What a server does only once is stated apart: it reads the
release's tables, loads the tokenizer, looks for leaks and compares the two releases. Only the first
round asks for the last two.
"""

import argparse
import json
import os
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.chats import downloaded
from benchmarks.figure import show
from benchmarks.text_rows.prose import sentences
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.steps.cache_release import publish_release
from mm_assets.pipeline.steps.split_manifest import build_manifest
from mm_assets.report.browser import serving_pages
from mm_assets.sources.identity import sample_id
from mm_assets.store.formats.digests import WHOLE, as_hex
from mm_assets.store.formats.tables import TableWriter, read_table
from mm_assets.store.releases import current_id, release_ids
from mm_assets.store.store import Store
from mm_assets.threads import core_count, map_ahead
from mm_assets_tests.kit.chats import Chats, said

_ROWS = 4000
_MADE_BY = dict.fromkeys(("rows", "row_rejects"), "validated_rows") | {"samples": "tokenized_rows"}
_DIGESTS = ("content_id", "group_id", "images_group_id", "content_key", "fields_id", "pixels_id")
_MARK = '<mark class="match"'
_SEARCHES = {"the": _MARK, "returns a new": _MARK, "2024": " fit", "größe": "<h1>0 samples fit"}


def _make_store(chats: Chats, partitions: int, prose: list[str]) -> Store:
    draw = random.Random(0)
    rows = (
        said(
            f"<image>{n}. {draw.choice(prose)}",
            " ".join(draw.choices(prose, k=3)) if n % 100 else "",
            image="0.png",
            score=n % 7,
        )
        for n in range(_ROWS)
    )
    settings = {"partition_rows": 100 * _ROWS, "test_fraction": 0.001, "validation_fraction": 0.001}
    built = chats.write("rows.jsonl", rows).run_steps("encoded_cache", **settings)
    (original,) = built.partitions.values()
    paths = [f"part-{number:05}.jsonl" for number in range(partitions)]
    for path in paths:
        os.link(chats.source / "rows.jsonl", chats.source / path)
    inputs = Inputs(chats.resolved(**settings).settings)
    tables = {name: read_table(inputs.store, original.file(name)) for name in _MADE_BY}
    spelled = pa.array(json.dumps(sentence, ensure_ascii=False)[1:-1] for sentence in prose)

    def forge(path: str) -> PartitionState:
        inputs.source.file(path).outline()  # As a build leaves it.
        return _forge(inputs.store, original, _tables(tables, spelled, path), path)

    forged = list(map_ahead(forge, paths, core_count(), core_count()))
    for some in (forged[:-1], forged):
        publish_release(inputs, some, build_manifest(inputs, some, "benchmark"), "benchmark", None)
    return inputs.store


def _tables(original: dict[str, pa.Table], prose: pa.Array, path: str) -> dict[str, pa.Table]:
    draw, count = np.random.default_rng(list(path.encode())), original["rows"].num_rows

    def digests(size: int = WHOLE.itemsize) -> np.ndarray:
        return np.frombuffer(draw.bytes(count * size), f"S{size}")

    def with_columns(table: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
        return pa.table([columns.get(n, table[n]) for n in table.column_names], table.schema)

    def sentence() -> pa.Array:
        return prose.take(draw.integers(len(prose), size=count))

    new = {name: as_hex(digests()) for name in _DIGESTS}
    new |= {"prompt_id": new["group_id"], "images_prompt_id": new["images_group_id"]}
    new["shard"] = pa.repeat(path, original["row_rejects"].num_rows)
    first = original["rows"]["conversation"][0].as_py()
    before, between, after = re.split(r'(?<="text":")(?:[^"\\]|\\.)*', first)
    reply = pc.binary_join_element_wise(sentence(), sentence(), sentence(), " ")
    new["conversation"] = pc.binary_join_element_wise(before, sentence(), between, reply, after, "")
    # A hash and a few means, which is enough to keep the images from looking alike.
    facts = {"pixels_sha256": as_hex(digests()), "sketch": as_hex(digests(16).astype("S264"))}
    media = pa.Table.from_struct_array(original["rows"]["media"].combine_chunks().flatten())
    media = with_columns(media, facts).to_struct_array().combine_chunks()
    new["media"] = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32), media)
    forged = {}
    for name, table in original.items():
        ids = pa.array(sample_id("default", path, row) for row in table["row"].to_pylist())
        forged[name] = with_columns(table, new | {"sample_id": ids})
    return forged


def _forge(
    store: Store, original: PartitionState, tables: dict[str, pa.Table], path: str
) -> PartitionState:
    files, receipts = {}, {}
    for name, table in tables.items():
        with TableWriter(store, _MADE_BY[name], table.schema) as writer:
            writer.add_table(table)
            files[name] = writer.keep()
    changed = {"path": path} | {name: file.sha256 for name, file in files.items()}
    for stage, receipt in original.receipts.items():
        read = {name: value for name, value in changed.items() if name in receipt.spec.inputs}
        own = {
            "spec": receipt.spec.reading(**read),
            "outputs": {name: files.get(name, file) for name, file in receipt.outputs.items()},
            "summary": receipt.summary | ({"path": path} if stage == "source_shards" else {}),
        }
        receipts[stage] = store.commit(type(receipt)(**own, run_info=receipt.run_info))
    return PartitionState.recorded(path, receipts)


def _round(store: Store, partitions: int, is_first: bool) -> dict[str, float]:
    """The slowest request of each kind."""
    slowest: dict[str, float] = {}
    last = f"part-{partitions - 1:05}.jsonl"
    with serving_pages(store, 0) as address:

        def ask(kind: str, path: str, expected: str = "", **query: object) -> None:
            started = time.perf_counter()
            with build_opener(ProxyHandler({})).open(f"{address}/{path}?{urlencode(query)}") as got:
                page = got.read().decode(errors="replace")
            seconds = time.perf_counter() - started
            if expected not in page:
                raise RuntimeError(f"/{path} {query} does not say {expected!r}")
            print(f"  {seconds:5.2f} s  {kind}: /{path} {query or ''}", flush=True)
            slowest[kind] = max(seconds, slowest.get(kind, 0))

        ask("open", "current/samples", f"{partitions * _ROWS * 99 // 100:,} samples")
        ask("tokenizer", f"current/rows/{sample_id('default', 'part-00000.jsonl', 1)}", "Assistant")
        ask("page", "", "current")
        ask("page", "current", "Sequence length")
        ask("page", "current/samples", f"{last}, row {_ROWS - 1}", page=10**9)
        ask("page", "current/samples", ">test</span>", split="test")
        ask("page", "current/samples", f"{partitions:,} sample", row=7)
        ask("page", "current/rejects", "empty_text", page=2)
        ask("page", f"current/rows/{sample_id('default', last, 7)}", "data:image/")
        ask("page", f"current/rows/{sample_id('default', last, 8)}/thumbnail", "JFIF")
        for text, expected in _SEARCHES.items():
            ask("search", "current/samples", expected, text=text)
            ask("page", "current/samples", expected, text=text, page=2)
        ask("where", "current/samples", "<article", where="score = 3 AND sequence_length > 150")
        if is_first:
            ask("leaks", "current/leaks", "A leak is")
            ask("page", "current/leaks", "A leak is")
            (old,) = set(release_ids(store)) - {current_id(store)}
            ask("diff", "diff", f"{last}, row 1<", old=old)
            ask("page", "diff", f"{last}, row {_ROWS - 1}", old=old, page=10**9)
    return slowest


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.browser", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    options = parser.parse_args()
    partitions, started = options.rows // _ROWS, time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
        chats = Chats(Path(scratch), downloaded(options.model))
        store = _make_store(chats, partitions, sentences(None))
        size = (chats.source / "rows.jsonl").stat().st_size // _ROWS
        print(f"Made in {time.perf_counter() - started:.0f} s; {size} bytes a row", flush=True)
        rounds = [_round(store, partitions, not number) for number in range(options.rounds)]
    took = {kind: statistics.median(r[kind] for r in rounds if kind in r) for kind in rounds[0]}
    rows, count = f"{partitions * _ROWS:,} rows of {size} bytes", len(rounds)
    first = (
        f"once, {took['open']:.2g} s to open the release, {took['tokenizer']:.2g} s to load its "
        f"tokenizer, {took['leaks']:.0f} s to look for leaks and {took['diff']:.2g} s to compare "
        "two releases"
    )
    show(f"The slowest page of the browser, at {rows}", f"{took['page']:.2g} s", "", first, count)
    where = f"{took['where']:.2g} s for a `where` condition"
    show(f"The slowest text search, at {rows}", f"{took['search']:.2g} s", "", where, count)


if __name__ == "__main__":
    main()
