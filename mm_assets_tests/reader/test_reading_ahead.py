"""The disk is asked for a batch at once, and for the next one before that is wanted."""

import ctypes
import json
import mmap
import os

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, DataLoader, get_worker_info

from mm_assets import ResumableLoader, TokenBudgetSampler, open_cache
from mm_assets.errors import StoreError
from mm_assets.reader import checked, disk
from mm_assets.reader.checked import CheckedSamples
from mm_assets.reader.sampling.coming import with_coming
from mm_assets_tests.kit.chores import wait_until
from mm_assets_tests.kit.stores import copy_of, file_of
from mm_assets_tests.reader.test_damage import first_bit, flip


@pytest.fixture
def asked(monkeypatch):
    """The rows that this process has asked the disk for."""
    rows, locate = [], CheckedSamples._locate

    def noting(samples, row):
        rows.append(row)
        return locate(samples, row)

    monkeypatch.setattr(CheckedSamples, "_locate", noting)
    return rows


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("resumable", [False, True])
def test_each_process_asks_once_for_its_next_batch(built, asked, workers, resumable):
    cache = open_cache(built.store, "all")
    sampler = TokenBudgetSampler(cache.lengths, 10**6, max_batch_size=2)
    batches, turn = list(sampler.preview()), max(workers, 1)

    def so_far(items):
        assert bool(get_worker_info()) == bool(workers)
        return [item["sample_id"] for item in items], list(asked)

    options = {"collate_fn": so_far, "num_workers": workers}
    plain = DataLoader(cache, batch_sampler=sampler, **options)
    steps = list(ResumableLoader(cache, sampler, **options) if resumable else plain)
    assert len(steps) == len(batches) >= 6
    for step, (ids, rows) in enumerate(steps):
        assert ids == cache.manifest["sample_id"][batches[step]].tolist()
        own = batches[step % turn : step + turn + 1 : turn]
        assert rows == [row for batch in own for row in batch]


def test_the_bytes_asked_for_are_the_samples_own(built, monkeypatch):
    cache, spans = open_cache(built.store, "all"), []
    monkeypatch.setattr(checked, "ask_for", spans.extend)
    for index in range(len(cache)):
        spans.clear()
        item = cache[index]
        ids, labels, mask, grids, _, _, record, *features = (
            ctypes.string_at(start, stop - start) for start, stop in spans
        )
        assert ids + labels == np.array([item["input_ids"], item["labels"]], "<i4").tobytes()
        assert mask == item["generated_sequence_mask"].numpy().tobytes()
        assert grids == item["image_grid_thw"].numpy().tobytes()
        assert json.loads(record)["sample_id"] == item["sample_id"]
        assert b"".join(features) == item["visual_codes_packed"].numpy().tobytes()


def test_damage_that_lies_ahead_fails_only_its_own_batch(built, tmp_path):
    project = copy_of(built, tmp_path)
    path = project.store / file_of(project, "codes").name
    flip(path, first_bit(path, "codes"))
    (first,), rest = with_coming([[10], [0, 1, 2, 3, 4, 5]])
    for spoil in (path.stat, path.unlink):
        spoil()
        cache = open_cache(project.store, "all")
        assert cache[first]["sample_id"] == cache.manifest["sample_id"][10]
        with pytest.raises(StoreError, match=path.name):
            [cache[index] for index in rest]


def test_a_cache_that_is_part_of_a_larger_dataset_ignores_the_others_indexes(built):
    cache = open_cache(built.store, "all")
    both = ConcatDataset([cache.select([3, 4]), cache])
    loader = DataLoader(both, batch_sampler=with_coming([[0, 9], [1, 12]]), collate_fn=list)
    found = [item["sample_id"] for batch in loader for item in batch]
    assert found == cache.manifest["sample_id"][[3, 7, 4, 10]].tolist()


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs a way out of the page cache")
def test_what_is_asked_for_comes_into_the_page_cache_and_no_more(tmp_path):
    with (tmp_path / "data").open("w+b") as file:
        file.write(bytes(64 * mmap.PAGESIZE))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def cached():
        pages = (ctypes.c_ubyte * 64)()
        ctypes.CDLL(None).mincore(data.ctypes.data_as(ctypes.c_void_p), data.size, pages)
        return [number for number, flags in enumerate(pages) if flags & 1]

    if cached():
        pytest.skip("This file system keeps its files in memory.")
    use, page = disk.DiskUse(), mmap.PAGESIZE
    assert [use.count_sample() or use.is_recent for _ in range(1000)][::999] == [True, False]
    spans = [(3 * page + 1, 4 * page), (4 * page, 5 * page + 1), (9 * page, 9 * page + 1)]
    disk.ask_for((np.array(spans) + disk.address_of(data.data)).tolist())
    wait_until(lambda: cached() == [3, 4, 5, 9])
    assert [use.count_sample() or use.is_recent for _ in range(20)][-1]
