"""Features are written once, and damage to them costs only what was hit."""

import hashlib
import shutil
import uuid
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from mm_assets import open_cache
from mm_assets.errors import ShardError
from mm_assets.lineage.audit import audit
from mm_assets.pipeline.executors import scheduling
from mm_assets.store.features import move, segment_files, segment_indexes
from mm_assets.store.files.local import LocalFiles
from mm_assets.store.formats.segments import made_by, write_segment
from mm_assets.store.references import references_of
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.frozen import FIRST, SECOND, Frozen
from mm_assets_tests.kit.stores import current_records, file_of, flip

STAGE = "encoded_cache"


def rows(chats, numbers, size=(64, 64)):
    for number in numbers:
        (chats.source / f"p{number}.png").write_bytes(png(100 + number, size))
    return [said(f"<image>Number {n}?", "Yes.", image=f"p{n}.png", id=n) for n in numbers]


class Unbatched(Chats):
    def build(self, **changes):
        """Each picture goes through the model alone, so that it always rounds alike."""
        return super().build(max_vision_patch_tokens=1, **changes)


def two_shards(folder):
    """Seven pictures, of which both shards show the one numbered 3."""
    chats = Unbatched(folder)
    return chats.write("a.jsonl", rows(chats, range(4))).write("b.jsonl", rows(chats, range(3, 7)))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    chats = two_shards(tmp_path_factory.mktemp("segments"))
    chats.result = chats.build()
    return chats


@pytest.fixture
def chats(original, tmp_path):
    chats = two_shards(tmp_path)
    shutil.copytree(original.store, chats.store)
    return chats


def segments(project):
    return {file.name for file in segment_files(Store(project.store), STAGE)}


def references(project, partition=0):
    release = current_records(project)[0]
    features = release.description.feature_sets["encoder"]
    return references_of(Store(project.store), release.partitions[partition], features)


def features(project, release=None):
    cache = open_cache(project.store, "all", release)
    return [item["visual_codes_packed"].tolist() for item in cache]


def flip_an_entry(project):
    found = references(project)
    path = project.store / found.segment_of(0).name
    flip(path, (found.offsets[0, 0] + 0.5) / path.stat().st_size)


def test_each_byte_is_written_once_and_never_read_by_the_build(tmp_path, monkeypatch):
    chats, adopted, hashed = two_shards(tmp_path), Counter(), set()
    adopt, file_digest = LocalFiles.adopt, hashlib.file_digest

    def noting_digest(file, name):
        hashed.add((digest := file_digest(file, name)).hexdigest())
        return digest

    monkeypatch.setattr(hashlib, "file_digest", noting_digest)
    monkeypatch.setattr(LocalFiles, "adopt", lambda *a: adopted.update([a[1]]) or adopt(*a))
    assert chats.build()["images_encoded"] == 7
    chats.build()

    written = [name for name in adopted.elements() if name.endswith(".safetensors")]
    assert sorted(written) == sorted(
        path.relative_to(chats.store).as_posix() for path in chats.store.rglob("*.safetensors")
    )
    assert sum(map(len, segment_indexes(Store(chats.store), STAGE))) == 7
    for name in segments(chats):
        assert Path(name).stem == hashlib.sha256((chats.store / name).read_bytes()).hexdigest()
        assert Path(name).stem not in hashed


def test_one_more_picture_among_600_writes_under_a_fifth_of_the_store(tmp_path):
    def sizes():
        files = (path for path in chats.store.rglob("*") if path.is_file())
        return {(path, path.stat().st_mtime_ns): path.stat().st_size for path in files}

    chats = Chats(tmp_path)
    listed = rows(chats, range(601), (192, 192))
    chats.write("a.jsonl", listed[:600]).build(precision="float32")
    before = sizes()
    assert chats.write("a.jsonl", listed).build(precision="float32")["images_encoded"] == 1
    assert sum(size for file, size in sizes().items() if file not in before) < (
        sum(before.values()) / 5
    )


def test_segments_follow_the_source_and_tell_who_made_them(original):
    samples = pq.read_table(original.store / file_of(original, "samples").name)
    keys = [bytes.fromhex(keys[0]) for keys in samples["feature_keys"].to_pylist()]
    order = list(map(references(original).key_list().index, keys))
    assert (np.diff(references(original).offsets[order, 0]) > 0).all()
    made = made_by(Store(original.store), file_of(original, "codes"))
    assert (made.run_id, made.device[:3]) == (original.result["run_id"], "cpu")


def test_a_release_id_depends_on_no_cut_and_no_compaction(original, tmp_path, monkeypatch):
    chats, release = two_shards(tmp_path), original.result["release"]
    monkeypatch.setattr(scheduling, "_CHUNK_ENTRIES", 2)
    assert chats.build(checkpoint_seconds=0)["release"] == release
    cut = segments(chats)
    assert len(cut) == 7

    before = features(chats)
    move(store := Store(chats.store), STAGE, cut)
    list(map(store.files.delete, cut))
    assert (len(segments(chats)), features(chats)) == (1, before)
    shutil.rmtree(chats.store / "receipts" / STAGE)
    result = chats.build()
    assert (result["release"], result["images_encoded"]) == (release, 0)


def test_a_task_that_runs_twice_encodes_and_saves_nothing_twice(original, tmp_path, monkeypatch):
    run_chunk = scheduling.run_chunk
    monkeypatch.setattr(scheduling, "run_chunk", lambda *a: run_chunk(*a) and run_chunk(*a))
    chats = two_shards(tmp_path)
    assert chats.build()["release"] == original.result["release"]
    assert len(segments(chats)) == 2
    assert not list(chats.store.glob("scratch/chunks/*"))


def test_a_stop_between_segments_and_references_loses_no_entry(original, tmp_path, monkeypatch):
    def stopping(*_):
        raise KeyboardInterrupt

    chats = Unbatched(tmp_path)
    chats.write("a.jsonl", rows(chats, range(4)))
    with monkeypatch.context() as patch:
        patch.setattr(scheduling, "write_references", stopping)
        with pytest.raises(KeyboardInterrupt):
            chats.build()
    assert segments(chats)
    assert not (chats.store / "references").exists()
    shutil.rmtree(chats.store / "scratch")
    result = two_shards(tmp_path).build()
    assert (result["release"], result["images_encoded"]) == (original.result["release"], 3)


def test_a_bad_shard_leaves_its_shared_picture_to_another(tmp_path, monkeypatch):
    run_chunk = scheduling.run_chunk

    def failing(worker, stage, partition, *more):
        if partition.key == "a.jsonl":
            raise ShardError("a.jsonl is bad.")
        return run_chunk(worker, stage, partition, *more)

    chats = two_shards(tmp_path)
    monkeypatch.setattr(scheduling, "run_chunk", failing)
    with pytest.raises(ShardError, match="1 of 2 shards failed"):
        chats.build()
    monkeypatch.undo()
    assert chats.build()["images_encoded"] == 3


def test_a_flipped_entry_is_encoded_again_and_older_releases_are_mended(chats, original):
    wanted = features(chats)
    chats.write("a.jsonl", rows(chats, range(3))).build()
    flip_an_entry(chats)
    assert chats.build()["images_encoded"] == 1
    assert features(chats, original.result["release"]) == wanted
    assert audit(str(chats.store), original.result["release"], drift=False).faults == ()


@pytest.mark.parametrize(
    ("pattern", "at"),
    [
        (f"references/{STAGE}/*", 0.5),
        (f"data/{STAGE}/*.entries.safetensors", 0.99),
        (f"data/{STAGE}/*.places.safetensors", 0.99),
        (f"data/{STAGE}/{'?' * 64}.safetensors", 0.0004),
    ],
    ids=["references", "entries", "places", "a segment's header"],
)
def test_damage_beside_the_entries_encodes_nothing(chats, original, pattern, at):
    for path in chats.store.glob(pattern):
        flip(path, at)
    result = chats.build()
    assert (result["shards_built"], result["images_encoded"]) == (2, 0)
    assert (result["release"], features(chats)) == (original.result["release"], features(original))
    assert audit(str(chats.store), drift=False).faults == ()


def test_a_build_with_nothing_to_do_opens_no_segment(chats, monkeypatch):
    names, read = [], LocalFiles.read
    monkeypatch.setattr(LocalFiles, "read", lambda *a: names.append(a[1]) or read(*a))
    assert chats.build()["shards_built"] == 0
    assert names
    assert not [name for name in names if name.startswith(f"data/{STAGE}")]


@pytest.fixture
def old(tmp_path):
    """Format 2, with several outputs for each picture."""
    model = FIRST / "models/qwen3_vl"
    return Frozen(tmp_path, SECOND / "stores/scored", SECOND / "source/pairs", model, {})


def test_old_packs_are_used_as_they_lie_and_a_flipped_one_is_mended(old):
    packs = {name: (old.store / name).read_bytes() for name in segments(old)}
    assert old.build(**old.own)["images_encoded"] == 0
    assert segments(old) == packs.keys()

    # Another processor may round otherwise, so the entry comes again from a copy.
    found, store = references(old), Store(old.store)
    write_segment(store, STAGE, found.kind, {found.key_list()[0]: found.read(store, 0)}, None)
    flip_an_entry(old)
    assert old.build(**old.own)["images_encoded"] == 0
    assert {name: (old.store / name).read_bytes() for name in packs} == packs


def test_a_flipped_key_in_an_old_pack_encodes_nothing_and_is_mended(old):
    path = old.store / references(old).segments[0].name
    whole = path.read_bytes()
    flip(path, 1 - 20 / len(whole))
    assert old.build(**old.own)["images_encoded"] == 0
    assert path.read_bytes() == whole


def test_an_old_entry_that_lost_one_output_is_encoded_whole(old):
    lost = references(old)
    (old.store / lost.segments[-1].name).unlink()
    assert old.build(**old.own)["images_encoded"] == len(lost)
    assert set(references(old).segments).isdisjoint(lost.segments)


def test_what_a_killed_build_of_format_2_saved_is_used(old):
    wanted, unfinished = features(old), old.store / "scratch/checkpoints" / ("0" * 64)
    unfinished.mkdir(parents=True)
    for name in segments(old):
        (old.store / name).rename(unfinished / f"{uuid.uuid4().hex}.safetensors")
    shutil.rmtree(old.store / "receipts" / STAGE)
    assert old.build(**old.own)["images_encoded"] == 0
    assert (features(old), unfinished.exists()) == (wanted, False)
