"""Inputs after public bug reports about files, which lie beside the conformance set."""

import pytest
from PIL import Image

from mm_assets.errors import ShardError
from mm_assets_tests.kit.validation import open_source, partitions, results

COLOURS = ["red", "green", "blue", "yellow"]


@pytest.fixture
def reported(conformance):
    return conformance.parent / "reported"


def replies(found):
    return [row.conversation.messages[-1].parts[0] for row in found]


@pytest.mark.parametrize(
    ("case", "form", "rows"),
    [
        ("json-parts", "{}", 3),
        ("class-label", "{}", 4),
        ("save-to-disk-cache", "{}", 4),
        ("kohya-folder", "a {} square", 4),
        ("tar-mask", "a {} square", 4),
    ],
)
def test_each_row_has_one_picture_and_teaches_its_colour(reported, case, form, rows):
    found, source = results(reported / case), open_source(reported / case)
    assert sorted(replies(found)) == sorted(map(form.format, COLOURS[:rows]))
    assert [len(row.conversation.media) for row in found] == [1] * rows
    assert source.shards()
    assert source.skipped == {}


@pytest.mark.parametrize(
    ("case", "details"),
    [
        ("duplicate-keys", ["the key 'image'", "the key 'from'"]),
        ("multipage-tiff", ["3 pages"]),
        ("picture-formats", ["HEIC"]),
    ],
)
def test_a_reject_names_its_cause(reported, case, details):
    found = [row.detail for row in results(reported / case) if hasattr(row, "detail")]
    assert all(cause in detail for cause, detail in zip(details, found, strict=True))


def test_the_frames_of_a_tar_brighten(reported):
    source = open_source(reported / "tar-picture-order")
    (row,) = source.rows(*partitions(source), None, [1])
    frames = (Image.open(row.open(one)) for one in row.conversation().media)
    assert [frame.convert("L").getpixel((0, 0)) for frame in frames] == list(range(0, 201, 20))


def test_files_that_are_not_read_are_named(reported):
    source = open_source(reported / "zst-and-xlsx")
    source.shards()
    assert list(source.skipped) == ["part-1.jsonl.zst", "part-2.xlsx", "part-3.zip"]
    with pytest.raises(ShardError, match=r"images\.zip"):
        results(reported / "imagefolder-zip")
