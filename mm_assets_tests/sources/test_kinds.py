"""A second kind of media goes through a build with no code but its own and its layout's."""

import hashlib
import tracemalloc
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
from PIL import Image

from mm_assets import open_cache
from mm_assets.errors import RowRejected
from mm_assets.lineage.audit import audit
from mm_assets.lineage.gc import collect
from mm_assets.sources.kinds import KINDS
from mm_assets.sources.layouts import LAYOUTS
from mm_assets.sources.layouts.messages import Messages
from mm_assets.sources.pictures import files
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.validation import results


def describe(file, media, settings):
    if not (colour := file.read()).startswith(b"#"):
        raise RowRejected("undecodable_image", "it names no colour")
    return replace(media, width=64, height=32, pixels_sha256=media.sha256, frames=len(colour))


def load(file, parameters):
    return nullcontext(Image.new("RGB", (64, 32), file.read().decode()))


SWATCHES = SimpleNamespace(describe=describe, load=load)
"""A file that spells a colour, such as `#ff0000`."""


class WithSwatches(Messages):
    def read(self, record):
        found = super().read(record)
        media = (replace(m, kind="swatch") if m.content.endswith("rgb") else m for m in found.media)
        return replace(found, media=tuple(media))


@pytest.fixture
def chats(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "swatch", f"{__name__}:SWATCHES")
    monkeypatch.setitem(LAYOUTS, "messages", WithSwatches)
    chats = Chats(tmp_path)
    for name, text in {"red": "#ff0000", "blue": "#0000ff", "bad": "mauve"}.items():
        (chats.source / f"{name}.rgb").write_text(text)
    Image.new("RGB", (64, 32), "red").save(chats.source / "red.png")
    return chats


def test_a_new_kind_is_checked_encoded_once_read_and_collected(chats):
    names = ["red.png", "red.rgb", "blue.rgb", "red.rgb", "bad.rgb"]
    rows = [said(f"Is it colour {n}?", "Yes.", images=[name]) for n, name in enumerate(names)]
    cache = chats.write("rows.jsonl", rows).cache()
    assert chats.result["images_encoded"] == 3
    assert cache.rejects[["row", "reason"]].values.tolist() == [[4, "undecodable_image"]]
    picture, red, blue, _ = (item["visual_codes_packed"] for item in cache)
    assert red.equal(picture)
    assert not red.equal(blue)

    del cache
    assert chats.write("rows.jsonl", rows[1:2]).build()["images_encoded"] == 0
    collect(str(chats.store), 0, apply=True, grace_hours=0)
    assert open_cache(chats.store)[0]["visual_codes_packed"].equal(red)
    assert audit(str(chats.store)).faults == ()


def test_two_ranges_of_one_file_have_features_of_their_own(chats, monkeypatch):
    class WithRanges(WithSwatches):
        def read(self, record):
            found = super().read(record)
            ranged = replace(found.media[0], start=record.number, end=record.number + 1)
            return replace(found, media=(ranged,))

    def by_range(file, parameters):
        return nullcontext(Image.new("RGB", (64, 32), ("red", "blue")[int(parameters["range"][0])]))

    monkeypatch.setitem(LAYOUTS, "messages", WithRanges)
    monkeypatch.setattr(SWATCHES, "load", by_range)
    first, second = chats.write("rows.jsonl", [said("?", "So.", images=["red.rgb"])] * 2).cache()
    assert not first["visual_codes_packed"].equal(second["visual_codes_packed"])


def test_a_long_file_reaches_its_kind_without_being_held_whole(chats, monkeypatch):
    def by_its_end(file, media, settings):
        file.seek(-7, 2)
        return describe(file, media, settings)

    monkeypatch.setattr(SWATCHES, "describe", by_its_end)
    monkeypatch.setattr(files, "_MOST_IN_MEMORY", 2**20)
    (chats.source / "long.rgb").write_bytes(data := bytes(2**25) + b"#ff0000")
    chats.write("rows.jsonl", [said("What colour?", "Red.", images=["long.rgb"])])
    tracemalloc.start()
    try:
        (row,) = results(chats.source)
        assert tracemalloc.get_traced_memory()[1] < len(data) / 4
    finally:
        tracemalloc.stop()
    assert row.conversation.media[0].sha256 == hashlib.sha256(data).hexdigest()
