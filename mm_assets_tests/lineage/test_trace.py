import pyarrow.parquet as pq
import pytest

from mm_assets import open_cache
from mm_assets.errors import StoreError
from mm_assets.io.digests import digest_bytes, digest_file
from mm_assets.lineage.trace import trace
from mm_assets.sources.identity import sample_id
from mm_assets_tests.kit.corpus import GRAPH, edited, make_row, png, write_graph_shard, zebra_row
from mm_assets_tests.kit.project import CHESS_0, MAZE
from mm_assets_tests.kit.stores import current_records, file_of, flip

IN_MAZE = sample_id("Maze & Co", MAZE, 2)


def test_a_sample_is_followed_from_its_file_to_its_split(taught_once):
    found, item = (
        trace(str(taught_once.store), IN_MAZE[:9]),
        open_cache(taught_once.store).by_id(IN_MAZE),
    )
    assert (found.sample_id, found.source.path, found.row) == (IN_MAZE, MAZE, 2)
    assert found.source.sha256 == digest_file(taught_once.source / MAZE)
    row = taught_once.rows[MAZE][2]
    assert [image.sha256 for image in found.images] == [
        digest_bytes(cell["bytes"]) for cell in row["images"]
    ]
    assert [image.grid for image in found.images] == item["image_grid_thw"].tolist()
    place = found.placement
    assert (place.split, place.sequence_length) == (item["split"], len(item["input_ids"]))
    ledger = dict(
        zip(
            *pq.read_table(taught_once.store / place.ledger_entry).to_pydict().values(), strict=True
        )
    )
    assert ledger[place.unit] == item["split"]
    assert place.files["teacher_ids"] == file_of(taught_once, "teacher_ids", 1).name
    made = current_records(taught_once)[1].contracts
    assert {kind: one.fingerprint for kind, one in found.contracts.items()} == {
        kind: made[kind].fingerprint for kind in ("tokenizer", "encoder", "teacher")
    }
    assert {"teacher_topk", "teacher_contract"} <= {run.stage for run in found.runs}
    assert all((taught_once.store / run.receipt).is_file() for run in found.runs)


def test_each_stage_names_the_run_that_did_it(built):
    first = current_records(built)[1].run_info.run_id
    second = built.build(system_prompt="Draw.")["run_id"]
    runs = {run.stage: run.run_id for run in trace(str(built.store), IN_MAZE).runs}
    stages = ("validated_rows", "tokenized_rows", "encoded_cache", "cache_release")
    assert [runs[stage] for stage in stages] == [first, second, first, second]


def test_each_picture_names_its_bytes_and_the_run_that_encoded_them(built):
    first = current_records(built)[1].run_info.run_id
    built.write(MAZE, [*built.rows[MAZE][:2], edited(make_row(5), last_picture=png(77))])
    second = built.build()["run_id"]
    images = trace(str(built.store), IN_MAZE).images
    assert [image.encoded_by.run_id for image in images] == [first, second]
    places = [image.features["codes"] for image in images]
    data = [(built.store / p.segment).read_bytes()[p.offset :][: p.length] for p in places]
    item = open_cache(built.store).by_id(IN_MAZE)
    assert b"".join(data) == item["visual_codes_packed"].numpy().tobytes()


def test_images_from_the_overlay_are_marked(built):
    overlay = built.folder / "overlay"
    shard = write_graph_shard(built.source, overlay, [zebra_row(30, reasoning=10)])
    built.build(overlay=overlay)
    found = trace(str(built.store), sample_id(GRAPH, f"{GRAPH}/{shard.name}", 0))
    assert found.overlay.sha256 == digest_file(overlay / "data" / shard.name)
    assert [i.column for i in found.images if i.from_overlay] == ["reasoning_image_10"]


def test_a_rejected_row_shows_why_and_how_far_it_came(built):
    built.write(MAZE, [make_row(4, pictures=0, question="?")])
    built.build(max_sequence_length=25)
    blank, long = (trace(str(built.store), sample_id("Chess", CHESS_0, row)) for row in (4, 0))
    assert (blank.rejected.reason, blank.placement, blank.images) == ("empty_text", None, [])
    assert (blank.runs[-2].stage, long.runs[-2].stage) == ("validated_rows", "tokenized_rows")
    assert (long.rejected.reason, list(long.contracts)) == ("context_overflow", ["tokenizer"])
    assert [image.sizes for image in long.images] == [{"decoded": [64, 64]}] * 2


def test_an_id_that_only_an_older_release_has_says_so(built):
    old = current_records(built)[0].id
    built.write(MAZE, [make_row(4)])
    new = built.build()["release"]
    found = trace(str(built.store), IN_MAZE)
    assert (found.release, found.absent_from) == (old, new)
    with pytest.raises(StoreError, match=f"--release {old}"):
        trace(str(built.store), IN_MAZE, new)


def test_an_unknown_id_and_a_damaged_file_are_named(built):
    with pytest.raises(StoreError, match="with the id xyz"):
        trace(str(built.store), "xyz")
    flip(built.store / file_of(built, "tokens", 1).name)
    with pytest.raises(StoreError, match=file_of(built, "tokens", 1).name):
        trace(str(built.store), IN_MAZE)
