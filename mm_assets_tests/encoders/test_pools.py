from concurrent.futures import ThreadPoolExecutor

import torch

from mm_assets.encoders.running.pools import torch_pool


def test_a_pool_sets_the_cores_of_its_own_threads_and_of_no_other():
    before = torch.get_num_threads()
    with torch_pool(3, before + 1, "test") as pool, ThreadPoolExecutor(1) as later:
        assert set(pool.map(lambda _: torch.get_num_threads(), range(30))) == {before + 1}
        assert later.submit(torch.get_num_threads).result() == before
    assert torch.get_num_threads() == before
