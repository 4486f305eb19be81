"""Segments, references and moving entries, with no model."""

import errno
import fcntl
import hashlib
import os
import random
import resource
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import load_file

from mm_assets.store.features import Features, move, segment_files, segment_indexes
from mm_assets.store.formats.segments import FeatureKind, open_segment, write_segment
from mm_assets.store.formats.tensors import RowType
from mm_assets.store.references import read_references, write_references
from mm_assets.store.store import Store

KIND = FeatureKind("contract", {"wide": RowType("F32", (2,)), "odd": RowType("U8", (3,))})


class Killed(Exception):
    pass


def entries_of(numbers, chance):
    """Each output of each entry has rows of its own."""
    return {
        hashlib.sha256(bytes([number])).digest(): {
            "wide": chance.randbytes(8 * chance.randint(1, 3)),
            "odd": chance.randbytes(3 * chance.randint(0, 3)),
        }
        for number in numbers
    }


def read_all(store, references):
    return {key: references.read(store, n) for n, key in enumerate(references.key_list())}


def test_a_damaged_segment_never_yields_wrong_bytes(tmp_path):
    store, entries = Store(tmp_path), entries_of(range(3), random.Random(0))
    (file,) = write_segment(store, "stage", KIND, entries, None).segments
    whole, salvaged = (tmp_path / file.name).read_bytes(), 0
    for position in [*range(len(whole[:2048].rstrip())), *range(2040, len(whole))]:
        for mask in (1, 4, 128):
            damaged = bytearray(whole)
            damaged[position] ^= mask
            (tmp_path / file.name).write_bytes(damaged)
            index = open_segment(store, file)
            for key, outputs in read_all(store, index).items() if index else ():
                assert outputs in (None, entries.get(key))
                salvaged += outputs is not None
    assert salvaged > 1000


@pytest.mark.parametrize("disk", ["as it is", "refuses direct writes", "writes short"])
def test_a_large_segment_holds_its_bytes_under_its_digest(tmp_path, monkeypatch, disk):
    def refusing(file, command, flags):
        if flags:
            raise OSError(errno.EINVAL, "Invalid argument")

    write, chance = os.write, random.Random(0)
    if disk == "refuses direct writes":
        monkeypatch.setattr(fcntl, "fcntl", refusing)
    elif disk == "writes short":
        monkeypatch.setattr(os, "write", lambda file, data: write(file, data[: 1 << 20]))
    entries = entries_of(range(3), chance)
    for outputs, rows in zip(entries.values(), (1_500_001, 7, 1_400_000), strict=True):
        outputs["odd"] = chance.randbytes(3 * rows)
    (file,) = write_segment(Store(tmp_path), "stage", KIND, entries, None).segments
    assert hashlib.sha256((tmp_path / file.name).read_bytes()).hexdigest() == file.sha256
    wanted = b"".join(one["odd"] for one in entries.values())
    assert load_file(tmp_path / file.name)["outputs.odd"].tobytes() == wanted


def test_a_disk_that_fills_within_a_large_segment_is_left_with_no_part_of_it(tmp_path):
    store, limits = Store(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    entries = {bytes(32): {"wide": bytes(9 << 20), "odd": b""}}
    for room in (5_000_001, 8 << 20, (9 << 20) + 1):  # In a block, after one, and in the tail.
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                write_segment(store, "stage", KIND, entries, None)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_a_search_opens_only_the_segments_that_references_do_not_account_for(tmp_path, monkeypatch):
    store, chance, opened = Store(tmp_path), random.Random(0), set()
    whole, partly, loose, foreign = (entries_of(range(n, n + 3), chance) for n in (0, 3, 6, 9))
    indexes = [write_segment(store, "stage", KIND, one, None) for one in (whole, partly, loose)]
    other = write_segment(store, "stage", FeatureKind("other", KIND.outputs), foreign, None)
    for references in (indexes[0], indexes[1].take(slice(2)), other):
        write_references(store, "stage", references)
    keys, read = np.array([*whole, *partly, *loose], "S32"), store.files.read
    with monkeypatch.context() as patch:
        patch.setattr(store.files, "read", lambda name, *at: opened.add(name) or read(name, *at))
        found = Features(store, KIND, keys.astype("S16")).search("stage").references(keys)
    assert read_all(store, found) == whole | partly | loose
    segments = {file.name for file in segment_files(store, "stage")}
    assert opened & segments == {index.segments[0].name for index in indexes[1:]}


def test_an_entry_that_is_used_twice_hides_no_other_of_its_size(tmp_path):
    store = Store(tmp_path)
    entries = {bytes([n] * 32): {"wide": bytes([n] * 8), "odd": b"abc"} for n in (1, 2)}
    index = write_segment(store, "stage", KIND, entries, None)
    write_references(store, "stage", index.take(np.array([0, 0])))
    keys = np.array(list(entries), "S32")
    found = Features(store, KIND, keys.astype("S16")).search("stage").references(keys)
    assert read_all(store, found) == entries


@pytest.mark.parametrize("seed", range(8))
def test_a_move_that_is_killed_loses_nothing_and_ends_with_only_what_is_used(
    tmp_path, monkeypatch, seed
):
    store, chance, tables = Store(tmp_path), random.Random(seed), {}
    entries = entries_of(range(20), chance)
    for start in range(0, 20, 5):
        write_segment(store, "stage", KIND, dict(list(entries.items())[start : start + 5]), None)
    for _ in range(3):
        keys = np.array(chosen := chance.sample(list(entries), 5), "S32")
        found = Features(store, KIND, keys.astype("S16")).search("stage").references(keys)
        tables[write_references(store, "stage", found)] = {key: entries[key] for key in chosen}
    going = {file.name for file in segment_files(store, "stage")}
    adopt, writes = store.files.adopt, iter(range(seed))

    def dying(*given):
        if next(writes, None) is None:
            raise Killed
        adopt(*given)

    def contents():
        return {table: read_all(store, read_references(store, table)) for table in tables}

    with monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(store.files, "adopt", dying)
        move(store, "stage", going)
    assert contents() == tables

    move(store, "stage", going)
    list(map(store.files.delete, going))
    assert contents() == tables
    left = [key for index in segment_indexes(store, "stage") for key in index.key_list()]
    assert sorted(left) == sorted(set().union(*tables.values()))


def test_a_move_keeps_two_passes_over_one_entry_apart(tmp_path):
    store, passes = Store(tmp_path), [entries_of([0], random.Random(seed)) for seed in (1, 2)]
    indexes = [write_segment(store, "stage", KIND, entries, None) for entries in passes]
    tables = [write_references(store, "stage", index) for index in indexes]
    move(store, "stage", going := {index.segments[0].name for index in indexes[:1]})
    list(map(store.files.delete, going))
    assert [read_all(store, read_references(store, table)) for table in tables] == passes
