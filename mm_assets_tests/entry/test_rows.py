"""What the store gives back of rows from memory."""

import io
import random
import tracemalloc
import zipfile
from datetime import date
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps
from transformers.image_utils import load_image

from mm_assets.errors import SettingsError, SourceError
from mm_assets.io.digests import Memo
from mm_assets.pipeline import storing
from mm_assets.pipeline.progress import Progress
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Number
from mm_assets.sources.memory.splits import splits_of
from mm_assets.sources.source import Source
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.memory import MODEL, image, stored_files

QA = {"question": "Which?", "answer": "This."}


@pytest.fixture(autouse=True)
def _no_model(monkeypatch):
    monkeypatch.setattr(storing.Model, "contract", lambda *_: None)


def stored(data, **changes):
    settings = Settings(store=str(Path("cache").absolute()), model=str(MODEL), **changes)
    location = storing.store_rows(splits_of(data), settings, Progress())
    return Source(settings.model_copy(update={"source": location}), Memo(None))


def names(data, **changes):
    return [shard.path for shard in stored(data, **changes).shards()]


def rows(data, **changes):
    source = stored(data, **changes)
    return [row for one in source.shards() for row in source.rows(source.inspect(one.path), None)]


def fields(data, name=None, **changes):
    found = (row.record.fields for row in rows(data, **changes))
    return [one[name] if name else dict(one) for one in found]


def jpeg(seed, **options):
    image(seed).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def pictured(count=3):
    columns = {"question": [f"Q{n}" for n in range(count)], "answer": ["A"] * count}
    columns["image"] = [{"bytes": jpeg(n), "path": f"{n}.jpg"} for n in range(count)]
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


def opened(value):
    return Image.open(io.BytesIO(value["bytes"]))


def test_rows_keep_their_own_keys_and_types():
    parts = [{"type": "image", "image": b"\x00\xff"}, {"type": "text", "text": "é\ud800"}]
    call = {"name": "f", "arguments": {"b": None, "a": "1"}}
    given = [
        said("Hi", "Ho", note="x"),
        said(parts, "Ho", note=[True]),
        said("Hi", "Ho", call=call),
    ]
    assert fields(given) == given
    assert list(fields(given)[2]["call"]["arguments"]) == ["b", "a"]


def test_values_of_other_libraries_become_json():
    more = [np.float32(0.1), np.int64(3), np.bool_(True), torch.tensor([1, 2]), np.array(["a"])]
    more += [date(2020, 1, 2), Path("a/b.png"), float("nan"), pd.NaT, (2**70,)]
    (found,) = fields([QA | {"more": more}], "more")
    assert found == [
        "0.1",
        "3",
        True,
        ["1", "2"],
        ["a"],
        "2020-01-02",
        "a/b.png",
        None,
        None,
        [str(2**70)],
    ]
    assert isinstance(found[0], Number)


def test_a_generator_may_reuse_its_dict_and_its_image():
    def reusing():
        one = QA | {"image": Image.new("L", (1, 1))}
        for grey in (1, 2, 3):
            one["image"].putpixel((0, 0), grey)
            yield one

    assert [opened(one).getpixel((0, 0)) for one in fields(reusing(), "image")] == [1, 2, 3]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I", "F", "CMYK"])
def test_a_pil_image_loses_nothing(mode):
    given = image(0).convert("L" if mode == "I;16" else "RGB").convert(mode)
    found = opened(*fields([QA | {"image": given}], "image"))
    assert (found.mode, found.tobytes()) == (mode, given.tobytes())
    assert found.getpalette() == given.getpalette()


def test_an_opened_file_is_kept_only_while_it_shows_the_same():
    Path("a.jpg").write_bytes(jpeg(0))
    same, edited, stale = (Image.open("a.jpg") for _ in range(3))
    edited.putpixel((0, 0), (1, 2, 3))
    found = fields([QA | {"image": one} for one in (same, edited)], "image")
    assert found[0]["bytes"] == jpeg(0)
    assert opened(found[1]).getpixel((0, 0)) == (1, 2, 3)
    stale.load()
    Path("a.jpg").write_bytes(jpeg(1))
    assert opened(*fields([QA | {"image": stale}], "image")).tobytes() == stale.tobytes()


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGB", "TIFF")])
def test_a_photo_that_lies_turned_is_turned_once_however_it_is_given(mode, kind):
    def shown(one):
        return load_image(opened(*fields([QA | {"image": one}], "image"))).tobytes()

    (exif := Image.Exif())[0x0112] = 6
    image(0).convert(mode).save("photo", kind, exif=exif)
    upright = load_image("photo").tobytes()
    assert upright != image(0).tobytes()
    assert shown(Image.open("photo")) == upright
    assert shown(Image.open(io.BytesIO(Path("photo").read_bytes()))) == upright
    assert shown(ImageOps.exif_transpose(Image.open("photo")).convert("RGB")) == upright
    if kind == "JPEG":
        by_hand = Image.open("photo").transpose(Image.Transpose.ROTATE_270)
        with pytest.raises(SourceError, match=r"row\['image'\].*exif_transpose"):
            shown(by_hand)
        by_hand.getexif().clear()
        assert shown(by_hand) == upright


@pytest.mark.parametrize(
    "view",
    [
        lambda one: one,
        lambda one: one.with_format("torch"),
        lambda one: one.with_format("pandas"),
        lambda one: one.map(lambda row: {"answer": "B"}),
        lambda one: one.to_iterable_dataset(),
        lambda one: one.to_iterable_dataset().with_format("numpy"),
    ],
)
def test_a_datasets_image_files_are_kept_as_they_are(view):
    assert fields(view(pictured()), "image") == [{"bytes": jpeg(n)} for n in range(3)]


def test_a_list_of_images_and_a_file_in_an_archive_are_kept():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("1.jpg", jpeg(1))
    images = [{"bytes": jpeg(0), "path": None}, {"bytes": None, "path": "zip://1.jpg::a.zip"}]
    given = datasets.Dataset.from_list([QA | {"images": images}])
    given = given.cast_column("images", datasets.List(datasets.Image()))
    assert fields(given, "images") == [[{"bytes": jpeg(0)}, {"bytes": jpeg(1)}]]


def test_views_give_the_rows_that_the_user_sees():
    def flipped(batch):
        images = [one.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for one in batch["image"]]
        return {"question": batch["question"], "answer": batch["question"], "image": images}

    picked = pictured(6).shuffle(seed=1).select([4, 0, 4]).with_transform(flipped)
    mapped = pictured().to_iterable_dataset().map(flipped, batched=True).skip(1)
    converted = pictured().cast_column("image", datasets.Image(mode="L")).shuffle(seed=2)
    for view in (picked, mapped, converted):
        found = [(one["answer"], opened(one["image"]).tobytes()) for one in fields(view)]
        assert found == [(one["answer"], one["image"].tobytes()) for one in view]
    assert fields(pictured(1).with_format(columns=["question", "answer"])) == [
        {"question": "Q0", "answer": "A"}
    ]


@pytest.mark.parametrize(
    "view",
    [
        lambda one: one,
        lambda one: one.with_transform(lambda batch: batch),
        lambda one: one.to_iterable_dataset(),
    ],
)
def test_features_say_what_a_value_means(view):
    text = datasets.Value("string")
    features = {"question": text, "answer": datasets.ClassLabel(names=["cat", "dog"])}
    features |= {"free": datasets.Json(), "filled": datasets.List({"a": text, "b": text})}
    given = {"question": "?", "answer": 1, "free": {"x": None, "y": "7"}, "filled": [{"a": "1"}]}
    dataset = datasets.Dataset.from_list([given], datasets.Features(features))
    assert fields(view(dataset)) == [given | {"answer": "dog"}]
    assert fields(view(dataset), "answer")[0].number == 1


def test_a_class_that_a_transform_has_changed_is_not_given_the_old_name():
    given = datasets.Dataset.from_list([{"question": "?", "answer": 0}])
    given = given.cast_column("answer", datasets.ClassLabel(names=["cat", "dog"]))
    assert fields(given.with_transform(lambda batch: batch | {"answer": [1]}), "answer") == ["1"]


def test_images_that_map_loses_are_refused_and_both_ways_out_work():
    def to_chat(one):
        return said([{"type": "image", "image": one["image"]}, {"type": "text", "text": "Q"}], "A")

    def apart(one):
        return said([{"type": "image"}, {"type": "text", "text": "Q"}], "A", images=[one["image"]])

    dataset = datasets.Dataset.from_list([{"image": image(0)}])
    with pytest.raises(SourceError, match=r"\['content'\]\[0\]\['image'\] was a PIL image"):
        stored(dataset.map(to_chat, remove_columns=dataset.column_names))
    for given in (dataset.map(apart, remove_columns=dataset.column_names), map(to_chat, dataset)):
        (one,) = rows(given)
        (media,) = (conversation := one.conversation()).media
        assert [list(message.texts) for message in conversation.messages] == [["Q"], ["A"]]
        assert Image.open(one.open(media)).tobytes() == dataset[0]["image"].tobytes()


def test_an_edit_renames_about_one_shard_and_order_is_kept():
    given, draw = [QA | {"n": str(n)} for n in range(400)], random.Random(0)
    before, costs = names(given, partition_rows=40), []
    assert len(before) > 5
    assert before != sorted(before)
    assert fields(given, partition_rows=40) == given
    for removed, added in [(1, 1), (0, 1), (1, 0)] * 3:
        edited, place = list(given), draw.randrange(400)
        edited[place : place + removed] = [QA | {"n": "new"}] * added
        costs.append(len(set(names(edited, partition_rows=40)) - set(before)))
    assert sorted(costs)[-3:] <= [1, 2, 3]
    assert min(costs) == 1


def test_equal_shards_are_all_listed():
    assert fields([QA] * 5, partition_rows=1) == [QA] * 5
    assert len(stored_files()) == 1


def test_memory_does_not_grow_with_the_rows():
    tracemalloc.start()
    try:
        stored(QA | {"image": bytes([n]) * 2**20} for n in range(64))
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()


def test_a_path_leads_where_it_would_in_the_program_unless_image_root_confines_it(monkeypatch):
    for seed, name in enumerate(["work/near.png", "above.png", "far.png"]):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(png(seed))
    paths = ["near.png", Path("../above.png"), str(Path("far.png").absolute())]
    monkeypatch.chdir("work")
    given = [QA | {"image": path} for path in paths]
    found, confined = rows(given), rows(given, image_root=str(Path.cwd()))
    monkeypatch.chdir("/")
    assert [one.open(one.conversation().media[0]).read() for one in found] == list(
        map(png, range(3))
    )
    assert [one.image_bytes(one.conversation().media[0].key) for one in confined] == [
        png(0),
        None,
        None,
    ]


def test_split_names_become_the_caches():
    given = {"train_sft": [QA], "dev": [QA], "test": [QA], "eval": []}
    assert [name.partition("-")[0] for name in names(given)] == ["train", "validation", "test"]


@pytest.mark.parametrize(
    ("given", "error", "told"),
    [
        ({"train": [QA], "ood": [QA]}, SettingsError, "key 'ood'.*train, validation or test"),
        ({"question": ["?"], "answer": ["!"]}, SettingsError, "from_dict"),
        (lambda: [QA], SettingsError, "Call the function"),
        ([], SourceError, "has no rows"),
        (iter([]), SourceError, "only once"),
        ([QA, "a.jsonl"], SourceError, "Row 1 of train is a str"),
        ([{"images": [np.zeros((2, 2, 3))]}], SourceError, r"row\['images'\]\[0\] is a ndarray"),
        ([QA | {"tags": {"a"}}], SourceError, r"row\['tags'\] is a set"),
        ([{"image": Image.open(io.BytesIO(png()[:80]))}], SourceError, "cannot be read"),
    ],
)
def test_what_cannot_be_stored_is_named(given, error, told):
    with pytest.raises(error, match=told):
        stored(given)
