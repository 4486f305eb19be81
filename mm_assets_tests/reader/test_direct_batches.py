"""Batches made of unread samples, held to those made of plain dicts."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from mm_assets import collate, open_cache
from mm_assets.reader.stored import StoredSample
from mm_assets_tests.kit.chats import MODELS, Chats, said
from mm_assets_tests.kit.trial import ROWS

BATCHES = [[0], [3, 1, 1], [2, 0, -1]]
PAIRS = [
    {"prompt": "<image>Which?", "chosen": "This.", "rejected": "Not that.", "images": [f"{n}.png"]}
    for n in range(4)
]


def require_equal(cache, monkeypatch, workers=0, **options):
    join = partial(collate, pad_token_id=cache.pad_token_id, **options)
    wanted = [join([{**cache[index]} for index in some]) for some in BATCHES]
    with monkeypatch.context() as patch:
        patch.setattr(StoredSample, "load", lambda *_: pytest.fail("A sample was copied."))
        found = list(DataLoader(cache, batch_sampler=BATCHES, collate_fn=join, num_workers=workers))
    for (batch, codes), (whole, whole_codes) in zip(found, wanted, strict=True):
        assert (type(batch), type(codes)) == (type(whole), type(whole_codes))
        ours, theirs = (
            {**fields, "codes": rows.tensor, **rows.extras}
            for fields, rows in ((batch, codes), (whole, whole_codes))
        )
        assert ours.keys() == theirs.keys()
        for name, value in theirs.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(ours[name], value, rtol=0, atol=0)
            else:
                assert ours[name] == value


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_bits(standin, tmp_path, monkeypatch, workers):
    drawn = said("<image>Draw.", "<image> or <image>", images=["0.png", "1.png", "3.png"])
    cache = Chats(tmp_path, standin).write("rows.json", [*ROWS, drawn]).cache()
    for options in ({}, {"unpack": False}, {"rows": "generated"}, {"rows": "none"}):
        require_equal(cache, monkeypatch, workers, **options)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("rows", "settings"),
    [(ROWS, {"teacher_model": str(MODELS / "qwen3_vl")}), (PAIRS, {"feature_dtype": "int8"})],
    ids=["teacher", "int8 pairs"],
)
def test_features_with_extras(tmp_path, monkeypatch, rows, settings):
    cache = Chats(tmp_path).write("rows.json", rows).cache(**settings)
    require_equal(cache, monkeypatch, workers=1)
    require_equal(cache.select([3, 2, 1, 0]), monkeypatch, unpack=False)


def test_pads_that_are_not_contiguous(tiny, tmp_path, monkeypatch):
    require_equal(Chats(tmp_path, tiny("mistral3")).write("rows.json", ROWS).cache(), monkeypatch)


def test_a_wrapper_or_a_collator_of_the_users_still_gets_whole_items(built):
    cache = open_cache(built.store, "all")

    class Wrapper:
        def __getattr__(self, name):
            return getattr(cache, name)

        def __getitem__(self, index):
            return cache[index] | {"sample_id": "changed"}

    join = partial(collate, pad_token_id=0)
    ((batch, _),) = DataLoader(Wrapper(), batch_sampler=[[0, 1]], collate_fn=join)
    assert batch["sample_ids"] == ["changed"] * 2
    for dataset in (cache, Subset(cache, [0, 1])):
        (items,) = DataLoader(dataset, batch_sampler=[[0, 1]], collate_fn=lambda items: items)
        assert [item["messages"] for item in items] == [cache[n]["messages"] for n in (0, 1)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_loader_inside_another_loaders_worker_gives_tensors(built):
    cache, join = open_cache(built.store, "all"), partial(collate, pad_token_id=0)

    class Mixer(IterableDataset):
        def __iter__(self):
            for _, codes in DataLoader(cache, batch_sampler=[[0, 1]], collate_fn=join):
                yield codes.tensor.sum()

    (found,) = DataLoader(Mixer(), batch_size=None, num_workers=1)
    assert found == join([cache[0], cache[1]])[1].tensor.sum()
