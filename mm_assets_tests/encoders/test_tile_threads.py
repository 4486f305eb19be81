import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mm_assets.encoders.cpu.tile_threads import TileThreads


@given(positions=st.integers(1, 2000), tile_rows=st.integers(8, 1024), threads=st.integers(1, 3))
def test_tiles_cover_the_rows_evenly_and_split_no_position(positions, tile_rows, threads):
    rows = range(4 * positions)
    tiles = [rows[tile] for tile in TileThreads(threads, tile_rows).tiles(len(rows), 4)]
    sizes = [len(tile) for tile in tiles]
    assert [row for tile in tiles for row in tile] == list(rows)
    assert all(size % 4 == 0 and 0 < size < tile_rows + 4 for size in sizes)
    assert max(sizes) - min(sizes) <= 4


@pytest.mark.parametrize(("threads", "members", "each"), [(2, 2, 1), (12, 6, 2), (64, 8, 8)])
def test_members_run_at_once_and_share_out_all_the_cores(threads, members, each):
    together = threading.Barrier(members, timeout=30)

    def cores(_):
        together.wait()
        return torch.get_num_threads()

    assert TileThreads(threads, None).map(cores, range(members)) == [each] * members
