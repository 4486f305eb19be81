import mmap
import multiprocessing
import random
import threading

import pytest

from mm_assets.errors import SettingsError, StoreError
from mm_assets.io.digests import digest_bytes
from mm_assets.store.files.local_copy import LocalCopy
from mm_assets.store.records import FileRef


def contents(number):
    return bytes([number]) * 100


def fetch(copy, number, log=None, sent=None):
    data = contents(number)

    def download():
        if log:
            with log.open("a") as file:
                file.write(f"{number} ")
        return [sent or data]

    return copy.fetch(FileRef(name=f"data/{number}", sha256=digest_bytes(data), size=100), download)


def held(copy):
    return sorted(path.read_bytes()[0] for path in copy.folder.glob("*copy"))


def read_many(copy, log, seed):
    for number in random.Random(seed).choices(range(12), k=150):
        assert fetch(copy, number, log).read_bytes() == contents(number)


def test_the_least_recently_used_goes_and_its_map_lives_on(tmp_path):
    copy = LocalCopy(tmp_path, 350)
    (tmp_path / "notes.txt").write_text("not a copy")
    fetch(copy, 0)
    with fetch(copy, 1).open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for number in (2, 0, 3):
        fetch(copy, number)
    assert held(copy) == [0, 2, 3]
    assert mapped[:] == contents(1)
    assert (tmp_path / "notes.txt").exists()


def test_a_path_just_handed_out_is_not_evicted(tmp_path):
    copy = LocalCopy(tmp_path, 50)
    path = fetch(copy, 0)
    other = threading.Thread(target=lambda: [fetch(copy, number) for number in (1, 2)])
    other.start()
    other.join()
    assert path.read_bytes() == contents(0)
    assert held(copy) == [0, 2]


def test_a_changed_copy_is_fetched_again_and_a_bad_download_is_not_kept(tmp_path):
    copy = LocalCopy(tmp_path, 1000)
    fetch(copy, 0).write_bytes(contents(9))
    assert fetch(copy, 0).read_bytes() == contents(0)
    assert fetch(copy, 1, sent=contents(9)) is None
    assert held(copy) == [0]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("limit", [600, 10_000])
def test_ranks_share_one_bounded_copy(tmp_path, limit):
    copy, log = LocalCopy(tmp_path / "copies", limit), tmp_path / "log"
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=read_many, args=(copy, log, seed)) for seed in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert 100 * len(held(copy)) <= limit
    assert (len(log.read_text().split()) == 12) == (limit > 1200)


def test_an_unusable_folder_or_bound_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Cannot keep a copy of data/0"):
        fetch(LocalCopy(tmp_path / "file", 1000), 0)
    with pytest.raises(SettingsError, match="local_copy_gb"):
        LocalCopy.at(tmp_path, 0)
