"""Arrow's types, which Parquet shares."""

import struct
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from mm_assets.errors import ShardError
from mm_assets_tests.kit.corpus import png, questions, write_rows, write_shard, zebra_row
from mm_assets_tests.kit.validation import (
    answered,
    open_source,
    partitions,
    reasons,
    results,
    spoken,
)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_pictures_embedded_as_datasets_writes_them_need_no_files(tmp_path, kind):
    cells = [{"bytes": png(size=(width, 8)), "path": "gone.png"} for width in (1, 2)]
    rows = [row | {"images": cells[:n]} for n, row in enumerate(questions(3))]
    found = results(write_rows(tmp_path / f"a.{kind}", rows))
    assert [[image.width for image in row.conversation.media] for row in found] == [
        [],
        [1],
        [1, 2],
    ]


def test_a_stream_whose_dictionary_changes_gives_a_late_row(tmp_path):
    batches = [
        pa.record_batch({name: pa.array([text]).dictionary_encode() for name, text in row.items()})
        for row in questions(5)
    ]
    with pa.ipc.new_stream(tmp_path / "a.arrow", batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    assert spoken(results(tmp_path, partition_rows=1)) == answered(5)


@pytest.mark.parametrize("kind", ["arrow", "feather"])
def test_an_offset_that_points_out_of_its_batch_fails_the_shard(tmp_path, kind):
    path = write_rows(tmp_path / f"a.{kind}", questions(3))
    sound, damaged = (struct.pack("<4i", 0, 11, offset, 33) for offset in (22, 2**30))
    path.write_bytes(path.read_bytes().replace(sound, damaged))
    with pytest.raises(ShardError, match=rf"^a\.{kind} is truncated, damaged or not Arrow"):
        results(tmp_path)


def test_messages_may_be_maps(tmp_path):
    messages = [{"role": "user", "content": "Question 0?"}, {"role": "gpt", "value": "Answer 0."}]
    column = pa.array([messages], pa.list_(pa.map_(pa.string(), pa.string())))
    pq.write_table(pa.table({"messages": column}), tmp_path / "a.parquet")
    assert spoken(results(tmp_path)) == answered(1)


@pytest.mark.parametrize(
    "extra",
    [
        pa.array([2**62], pa.timestamp("ms")),
        pa.array([[2**62]], pa.list_(pa.timestamp("ms"))),
        pa.array([{"at": 1}], pa.struct({"at": pa.timestamp("ms", "Nowhere/Land")})),
        pa.array([1], pa.timestamp("ms", "Nowhere/Land")),
        pa.array([1], pa.duration("ns")),
        pa.array([(1, 2, 3)], pa.month_day_nano_interval()),
        pa.array([1.5]).cast(pa.float16()),
        pa.array([float("inf")]),
        pa.array([bytes(16)], pa.uuid()),
        pa.array([[("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int8())),
    ],
    ids=lambda extra: str(extra.type),
)
def test_an_unused_column_of_any_type_harms_no_row(tmp_path, extra):
    table = pq.read_table(write_shard(tmp_path / "a.parquet", [zebra_row()]))
    feather.write_feather(table.append_column("extra", extra), tmp_path / "a.feather")
    assert reasons(results(tmp_path / "a.feather")) == [None]


@pytest.mark.parametrize("store_schema", [True, False])
@pytest.mark.slow
def test_a_huge_cell_that_every_row_repeats_is_never_held_for_all_rows(tmp_path, store_schema):
    size, rows = 2**23, 24
    answers = pa.DictionaryArray.from_arrays([0] * rows, ["x" * size])
    path = tmp_path / "a.parquet"
    table = pa.table({"question": ["q"] * rows, "answer": answers})
    limit = {"dictionary_pagesize_limit": 2 * size}
    pq.write_table(table, path, compression="zstd", store_schema=store_schema, **limit)
    assert path.stat().st_size < 10_000
    source, before = open_source(path), pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        streams = (source.rows(facts, None) for facts in partitions(source))
        held = [pa.total_allocated_bytes() - before for stream in streams for _ in stream]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(held) == rows
    assert max(peak, *held) < rows * size * 0.75
    assert reasons(results(path)) == ["row_too_large"] * rows
