import copy
import gc
import json
import pickle
import resource
import sys
from functools import partial

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, Subset, default_collate, default_convert
from transformers import AutoModelForImageTextToText, AutoTokenizer

from mm_assets import collate, collate_packed, model_inputs, open_cache, unpack_codes
from mm_assets.demo.standin import write_standin
from mm_assets.errors import ModelError, SettingsError, StoreError
from mm_assets.reader.maps import Maps
from mm_assets_tests.kit.checkpoints import write_idefics3, write_qwen3_vl
from mm_assets_tests.kit.corpus import GRAPH, make_row
from mm_assets_tests.kit.forging import compact
from mm_assets_tests.kit.loaders import with_imports
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, Project
from mm_assets_tests.kit.stores import copy_of, file_of


def assert_same(actual, expected):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert_same(getattr(actual, "extras", {}), getattr(expected, "extras", {}))
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same([actual[name] for name in expected], list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


@pytest.fixture(scope="module")
def three_shards(tmp_path_factory, standin):
    project = Project(tmp_path_factory.mktemp("three"), standin).with_shards()
    project.build()
    return project


@pytest.fixture
def project(three_shards, tmp_path):
    gc.collect()  # The maps of earlier tests count against the process's budget.
    return copy_of(three_shards, tmp_path)


def mapped_codes(project):
    names = {str(project.store / file_of(project, "codes", n).name) for n in range(3)}
    return [region for region in psutil.Process().memory_maps() if region.path in names]


def test_items_agree_with_their_manifest_rows(built):
    cache = open_cache(built.store)
    assert len(cache) == 11
    for item, row, length in zip(cache, cache.manifest.itertuples(), cache.lengths, strict=True):
        for name in ("sample_id", "split", "config", "group_id", "split_score"):
            assert item[name] == getattr(row, name)
        assert item["source"] == {"shard": row.shard, "row": row.row}
        assert len(item["input_ids"]) == length == row.sequence_length
        assert item["input_ids"].dtype == item["labels"].dtype == torch.int64
        assert item["visual_codes_packed"].shape == (row.visual_positions, 128)
        assert item["visual_codes_shape"] == (item["image_pad_mask"].sum(), 4, 4, 64)
        counts = item["generated_image_token_counts"]
        assert (len(counts), counts.sum()) == (
            row.generated_images,
            item["generated_flat_mask"].sum(),
        )
        assert_same(cache.by_id(row.sample_id), item)
    assert cache.rejects[["shard", "reason"]].to_numpy().tolist() == [[CHESS_1, "empty_text"]]


def test_the_stand_in_gives_balanced_bits_that_depend_on_the_picture(built):
    cache = open_cache(built.store, "all", configs="Chess")
    assert 0.45 < collate(list(cache), 0)[1].float().mean() < 0.55
    one, other = (collate([cache[index]], 0, rows="observed")[1] for index in (0, 1))
    assert (one != other).float().mean() > 0.3


@pytest.mark.parametrize(
    ("filters", "query"),
    [
        ({"split": "train"}, "split == 'train'"),
        ({"split": "test", "configs": [GRAPH]}, f"split == 'test' and config == '{GRAPH}'"),
        ({"configs": "Chess"}, "config == 'Chess'"),
    ],
)
def test_filters_pick_by_split_and_config(built, filters, query):
    expected = open_cache(built.store).manifest.query(query)["sample_id"].tolist()
    cache = open_cache(built.store, **filters)
    assert 0 < len(expected) < 11
    assert [item["sample_id"] for item in cache] == list(cache.manifest["sample_id"]) == expected


def test_length_filters_include_their_bounds_and_may_leave_nothing(built):
    lengths = np.unique(open_cache(built.store).lengths)
    kept = open_cache(built.store, min_length=lengths[1], max_length=lengths[-2])
    assert set(kept.lengths) == set(lengths[1:-1])
    nothing = open_cache(built.store, max_length=1)
    assert (list(nothing), len(nothing.manifest)) == ([], 0)
    with pytest.raises(KeyError, match="mm-assets trace"):
        nothing.by_id(kept[0]["sample_id"])


def test_wrong_calls_say_what_there_is(built, tmp_path):
    with pytest.raises(SettingsError, match="train, validation, test or all"):
        open_cache(built.store, "val")
    with pytest.raises(SettingsError, match=r"'chess'.*'Chess'"):
        open_cache(built.store, configs=["chess"])
    with pytest.raises(StoreError, match="no store"):
        open_cache(tmp_path)
    cache = open_cache(built.store)
    for sample_id in ("0" * 24, "g", cache[0]["sample_id"][:-1], cache[0]["sample_id"] + "0"):
        with pytest.raises(KeyError):
            cache.by_id(sample_id)
    with pytest.raises(IndexError):
        cache[11]


def test_editing_an_item_or_a_batch_leaves_the_cache_alone(built):
    cache = open_cache(built.store, "all")
    before = copy.deepcopy(cache[0])
    batch, codes = collate([cache[0]], 0, unpack=False)
    for value in [*cache[0].values(), *batch.values(), codes]:
        if isinstance(value, torch.Tensor):
            value.zero_()
    assert_same(cache[0], before)


@pytest.mark.parametrize(
    "collator",
    [
        partial(collate, pad_token_id=7),
        partial(collate, pad_token_id=7, rows="generated", unpack=False),
        collate_packed,
        lambda items: items[::-1] + copy.copy(items),
    ],
)
def test_a_loader_gives_the_batch_that_single_items_give(built, collator):
    cache = open_cache(built.store, "all")
    order = [10, 3, 3, 0, 8, 9, 1]
    (batch,) = DataLoader(Subset(cache, order), batch_size=7, collate_fn=collator)
    expected = collator([cache[index] for index in order])
    assert_same(batch, expected)


def test_an_item_is_a_dict_to_every_way_of_reading_it(built):
    cache = open_cache(built.store, "all")
    expected = dict(next(iter(cache)))
    copies = (dict, copy.copy, copy.deepcopy, dict.copy, lambda item: {**item}, lambda i: {} | i)
    others = (lambda item: dict(item.items()), lambda item: pickle.loads(pickle.dumps(item)))
    for make in (*copies, *others, lambda item: item | {}, default_convert, lambda item: item):
        assert_same(made := make(cache[0]), expected)
        assert isinstance(made, dict)
    assert_same(list(cache[0].values()), list(expected.values()))
    assert_same(
        [cache[0].get("labels"), cache[0].pop("tools")], [expected["labels"], expected["tools"]]
    )
    assert "not read yet" not in repr(cache[0]) + json.dumps(cache[0], default=str)
    assert type(next(iter(cache))) is type(cache.by_id(expected["sample_id"])) is dict
    one, other, plain = (cache[0], cache[0], {})
    for name in expected.keys() - {"sample_id", "messages"}:
        del one[name], other[name]
    plain.update(one)
    assert one == other == plain
    one = cache[0]
    for name in expected.keys() - {"labels", "source"}:
        del one[name]
    assert_same(default_collate([one])["labels"][0], expected["labels"])
    with pytest.raises(pa.ArrowInvalid, match=r"pass dict\(item\)"):
        pa.array([cache[0]])

    item = cache[0]
    item["labels"], item["weight"] = torch.zeros_like(expected["labels"]), 2
    del item["messages"], cache
    assert not collate([item], 0)[0]["labels"].any()
    assert item.keys() ^ expected.keys() == {"messages", "weight"}
    assert_same(item["visual_codes_packed"], expected["visual_codes_packed"])
    assert not item["labels"].any()


def test_items_edited_in_a_collator_are_collated_as_edited(built):
    def unsupervised(items):
        items[0]["labels"].fill_(-100)
        return collate(items, 0)

    batch, _ = next(iter(DataLoader(open_cache(built.store, "all"), 2, collate_fn=unsupervised)))
    assert (batch["labels"] != -100).any(dim=1).tolist() == [False, True]


@pytest.mark.parametrize("kind", ["wrapper", "subclass"])
def test_a_loader_goes_through_a_dataset_s_own_getitem(built, kind):
    cache = open_cache(built.store, "all")

    class Wrapper:
        def __getattr__(self, name):
            return getattr(cache, name)

        def __getitem__(self, index):
            return cache[index] | {"labels": cache[index]["labels"].fill_(-100)}

    class Subclass(type(cache)):
        __getitem__ = Wrapper.__getitem__

    dataset = Wrapper()
    if kind == "subclass":
        dataset = copy.copy(cache)
        dataset.__class__ = Subclass
    collator = partial(collate, pad_token_id=0)
    ((batch, _),) = DataLoader(dataset, batch_sampler=[[0, 1]], collate_fn=collator)
    assert batch["labels"].unique().tolist() == [-100]


def test_a_spawned_worker_reads_the_same_and_imports_neither_dagster_nor_transformers(built):
    cache = open_cache(built.store, "all")
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    batches, imported = zip(*DataLoader(cache, 4, collate_fn=with_imports, **options), strict=True)
    assert_same(batches, list(DataLoader(cache, 4, collate_fn=partial(collate, pad_token_id=0))))
    assert imported[-1] == {"torch"}


def test_a_spawned_worker_is_sent_no_index_and_maps_the_same_file(built):
    cache = open_cache(built.store)
    size = len(pickle.dumps(cache))
    assert cache.images(cache.by_id(cache.manifest["sample_id"][0]))
    assert len(pickle.dumps(cache)) < 1.02 * size
    assert size <= len(pickle.dumps(open_cache(built.store, max_length=1)))
    cache.lengths[:] = 0  # A program's own copy, which neither the file nor a worker sees.
    for other in (pickle.loads(pickle.dumps(cache)), open_cache(built.store)):
        assert other.lengths.tolist() == [len(item["input_ids"]) for item in cache]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_codes_are_mapped_only_once_read_and_never_become_private_memory(project):
    cache = open_cache(project.store)
    assert mapped_codes(project) == []
    assert len(list(cache)) == 12
    regions = mapped_codes(project)
    assert [(region.rss > 0, region.anonymous) for region in regions] == [(True, 0)] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_few_file_descriptors_limit_the_maps_and_not_the_reading(project, monkeypatch):
    expected = list(open_cache(project.store))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4, 4))
    cache = open_cache(project.store)
    assert_same(list(cache), expected)
    assert len(mapped_codes(project)) == 1


def test_all_caches_of_a_process_share_half_of_its_descriptors(project, monkeypatch):
    expected = list(open_cache(project.store))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (16, 16))
    caches = [open_cache(project.store) for _ in range(4)]
    for cache in caches * 2:
        assert_same(list(cache), expected)
    kept = [cache[index] for cache in caches for index in range(len(cache))]
    files = [file.path for file in psutil.Process().open_files()]
    # Eight, and the four of the last sample that was read.
    assert sum(path.endswith(".safetensors") for path in files if "split_man" not in path) <= 12
    assert_same(kept, expected * 4)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_readers_and_their_workers_read_on_when_entries_move(project, monkeypatch):
    collator = partial(collate, pad_token_id=0)
    expected = list(DataLoader(open_cache(project.store, "all"), 4, collate_fn=collator))
    before, cache = file_of(project, "codes"), open_cache(project.store, "all")
    loader = DataLoader(cache, 4, collate_fn=collator, num_workers=1, persistent_workers=True)
    # No segment stays mapped, so each must be found again through references that are stale.
    monkeypatch.setattr(Maps, "get", forgetting_segments(Maps.get))
    assert_same(list(loader), expected)
    kept = [cache[index] for index in range(4)]
    compact(project.store)
    assert not (project.store / before.name).exists()
    assert_same(collator(kept), expected[0])
    assert_same(list(loader), expected)
    assert_same(list(DataLoader(cache, 4, collate_fn=collator)), expected)


def forgetting_segments(get):
    return lambda maps, key, size, open_it: (
        open_it() if isinstance(key, str) else get(maps, key, size, open_it)
    )


def test_a_cache_and_its_workers_stay_on_their_release(project):
    first = open_cache(project.store).release
    expected = list(open_cache(project.store))
    unread = open_cache(project.store)
    project.write(CHESS_0, [make_row(50)])
    project.build()
    assert len(open_cache(project.store)) == 9
    for cache in (
        pickle.loads(pickle.dumps(unread)),
        unread,
        open_cache(project.store, None, first),
    ):
        assert cache.release == first
        assert_same(list(cache), expected)
        assert len(cache.manifest) == 12


def test_a_cut_file_is_named_when_it_is_first_read(project):
    file = file_of(project, "codes", -1)
    path = project.store / file.name
    path.write_bytes(path.read_bytes()[:-1])
    cache = open_cache(project.store)
    assert cache[0]["config"] == "Chess"
    with pytest.raises(StoreError, match=file.name):
        cache[-1]


def test_verify_passes_the_cache_s_own_model_and_says_what_differs_in_another(built, tmp_path):
    cache = open_cache(built.store, "train")
    tokenizer = AutoTokenizer.from_pretrained(built.model)
    cache.verify(tokenizer=tokenizer, model=built.model)
    assert cache.pad_token_id == tokenizer.pad_token_id
    with pytest.raises(ModelError, match="weights"):
        cache.verify(model=write_standin(tmp_path, seed=1))
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(ModelError, match="vocab_size"):
        cache.verify(tokenizer=tokenizer)
    with pytest.raises(SettingsError, match="a tokenizer, a model or both"):
        cache.verify()


@pytest.mark.parametrize("write_model", [write_qwen3_vl, write_idefics3])
def test_features_and_extras_reach_the_model_padded_or_packed(project, write_model):
    project.model = write_model(project.folder / "model")
    project.write(CHESS_0, [make_row(n, pictures=2 + n, size=(64, 96)) for n in range(3)])
    project.build(include=["Chess"], precision="float32", teacher_model=project.model)
    cache = open_cache(project.store, "all")
    items = [cache[2], cache[0], cache[5]]
    batch, codes = collate(items, cache.pad_token_id)

    model = AutoModelForImageTextToText.from_pretrained(project.model, dtype=torch.float32)
    raw_batch, raw = collate(items, cache.pad_token_id, unpack=False)
    for still_packed in (raw, raw.float()):
        with pytest.raises(ModelError, match="still packed"):
            model_inputs(model, raw_batch, still_packed)
    assert "mm_encoder_outputs" in model_inputs(model, raw_batch, unpack_codes(raw, raw_batch))
    with torch.no_grad():
        padded = model(**model_inputs(model, batch, codes))
        packed = model(**model_inputs(model, *collate_packed(items)))
    real = batch["attention_mask"].bool()
    torch.testing.assert_close(packed.logits[0], padded.logits[real], atol=1e-4, rtol=1e-4)
    # The student is its own teacher, so the extras must line up with its predictions.
    predicted = padded.logits[:, :-1][batch["labels"][:, 1:] != -100].log_softmax(-1)
    chosen = predicted.gather(1, codes.teacher_ids.long())
    torch.testing.assert_close(chosen, codes.teacher_logprobs.float(), atol=5e-3, rtol=0)
