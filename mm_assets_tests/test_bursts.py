import time

from hypothesis import given
from hypothesis import strategies as st

from mm_assets.bursts import bursts, in_bursts


@given(st.lists(st.integers()))
def test_every_item_comes_once_and_in_order(items):
    assert list(in_bursts(items)) == items


def test_slow_items_are_held_one_at_a_time():
    def slow():
        for number in range(3):
            time.sleep(0.01)
            yield number

    assert list(bursts(slow())) == [[0], [1], [2]]
