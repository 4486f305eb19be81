"""A cache that was opened without a split serves look-ups, and no loader."""

import pickle
from functools import partial

import pytest
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from mm_assets import (
    BagelDataset,
    ImageDataset,
    ResumableLoader,
    TokenBudgetSampler,
    collate,
    open_cache,
)
from mm_assets.errors import SettingsError
from mm_assets_tests.kit.loaders import drained

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'", "ignore:.*fork.*:DeprecationWarning")

JOIN = partial(collate, pad_token_id=0)


class Forwarding:
    def __init__(self, cache):
        self.cache = cache

    def __getattr__(self, name):
        return getattr(self.cache, name)

    def __getitem__(self, index):
        return self.cache[index]


class Own:
    def __init__(self, cache):
        self.cache = cache

    def __getitem__(self, index):
        return self.cache[index]


def resumable(dataset):
    return ResumableLoader(dataset, TokenBudgetSampler([1] * len(dataset), 4), collate_fn=JOIN)


LOADERS = {
    "plain": lambda cache: DataLoader(cache, 2, shuffle=True, collate_fn=JOIN),
    "own collator": lambda cache: DataLoader(cache, 2, collate_fn=list),
    "workers": lambda cache: DataLoader(cache, 2, collate_fn=JOIN, num_workers=1),
    "unbatched": lambda cache: DataLoader(cache, batch_size=None),
    "unbatched workers": lambda cache: DataLoader(cache, batch_size=None, num_workers=1),
    "subset": lambda cache: DataLoader(Subset(cache, [0, 1]), 2, collate_fn=JOIN),
    "wrapper": lambda cache: DataLoader(Forwarding(cache), batch_sampler=[[0]], collate_fn=JOIN),
    "sum": lambda cache: DataLoader(cache + cache, 2, collate_fn=JOIN),
    "joined": lambda cache: DataLoader(ConcatDataset([cache]), collate_fn=JOIN, num_workers=1),
    "joined in process": lambda cache: DataLoader(ConcatDataset([cache]), collate_fn=JOIN),
    "own dataset": lambda cache: DataLoader(Own(cache), sampler=[0], collate_fn=JOIN),
    "stateful": lambda cache: StatefulDataLoader(cache, 2, collate_fn=JOIN),
    "stateful workers": pytest.param(
        lambda cache: StatefulDataLoader(cache, collate_fn=JOIN, num_workers=1),
        marks=pytest.mark.slow,
    ),
    "resumable": resumable,
    "resumable joined": lambda cache: resumable(Subset(ConcatDataset([cache]), [0])),
    "pickled": lambda cache: DataLoader(pickle.loads(pickle.dumps(cache)), collate_fn=JOIN),
    "selected": lambda cache: DataLoader(cache.select(range(len(cache))), collate_fn=JOIN),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_loader_refuses_it_until_a_split_is_named(built, make):
    with pytest.raises(SettingsError, match=r'without a split.*split="train".*split="all"'):
        drained(make(open_cache(built.store)))
    assert list(make(open_cache(built.store, "all")))


def test_look_ups_give_what_all_gives(built):
    cache, whole = open_cache(built.store), open_cache(built.store, "all")
    ids = whole.manifest["sample_id"].tolist()
    assert [item["sample_id"] for item in cache] == cache.manifest["sample_id"].tolist() == ids
    assert JOIN([cache[0], cache.by_id(ids[1])])[0]["sample_ids"] == ids[:2]
    assert cache.images(cache[0])
    assert Subset(cache, [1])[0]["sample_id"] == ids[1]
    held_out = (whole.manifest["split"] != "train").sum()
    with pytest.raises(SettingsError, match=f"{held_out} of these 11 samples"):
        cache.require_split()


def test_what_is_narrowed_to_training_samples_needs_no_split(built):
    cache = open_cache(built.store)
    trained = cache.manifest["split"] == "train"
    ((batch, _),) = DataLoader(cache.select(trained), 11, collate_fn=JOIN)
    assert batch["sample_ids"] == open_cache(built.store, "train").manifest["sample_id"].tolist()
    with pytest.raises(SettingsError, match="without a split"):
        cache.select(~trained).require_split()
    for config, rows in cache.manifest.groupby("config"):
        narrowed = open_cache(built.store, configs=config)
        if set(rows["split"]) == {"train"}:
            narrowed.require_split()
        else:
            with pytest.raises(SettingsError):
                narrowed.require_split()


def test_datasets_for_other_trainers_refuse_it(built):
    with pytest.raises(SettingsError, match="without a split"):
        ImageDataset(open_cache(built.store))
    with pytest.raises(SettingsError, match="without a split"):
        BagelDataset(open_cache(built.store), None, None, None)
