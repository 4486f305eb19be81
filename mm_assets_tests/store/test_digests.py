import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm_assets.store.formats.digests import WHOLE, as_digests, as_hex, places_in, ranks

# Few words, so that digests agree in their first, second or third eight bytes, and end in zeros.
WORDS = st.sampled_from(["00" * 8, "00" * 7 + "01", "80" + "00" * 7, "ff" * 8])
DIGESTS = st.lists(st.lists(WORDS, min_size=4, max_size=4).map("".join), max_size=30)


def column(values):
    whole = pa.array(["padding", *values], pa.string())
    return pa.chunked_array([whole[1:3], whole[3:3], whole[3:]])


@given(DIGESTS, DIGESTS)
def test_ranks_and_places_are_those_of_pythons_own_sort(some, others):
    arrays = [as_digests(column(values), WHOLE) for values in (some, others)]
    distinct = sorted({*some, *others})
    found, count = ranks(*arrays)
    assert count == len(distinct)
    assert [r.tolist() for r in found] == [list(map(distinct.index, v)) for v in (some, others)]
    assert as_hex(arrays[0]).to_pylist() == some
    places = [sorted(others).index(one) if one in others else -1 for one in some]
    assert places_in(arrays[0], np.sort(arrays[1])).tolist() == places


@pytest.mark.parametrize("values", [["ab", "abcd"], ["zz"], ["abc"], ["ab", None], [None], [""]])
def test_what_is_no_digest_is_refused(values):
    with pytest.raises(ValueError):  # noqa: PT011
        as_digests(pa.array(values, pa.string()))
