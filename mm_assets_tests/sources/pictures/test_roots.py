import json
import re
from unicodedata import normalize

import pytest

from mm_assets.errors import ShardError
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.corpus import png, write_rows
from mm_assets_tests.kit.validation import open_source, results

SHARD = "set/labels/a.json"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def put(folder, widths):
    for path, width in widths.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(png(size=(width, 8)))


def found(source, *paths, **settings):
    """The width of each path's picture, or why there is none."""
    write_rows(source / SHARD, [said("q", "a", image=str(path)) for path in paths])
    rows = results(source, **settings)
    return [getattr(row, "reason", None) or row.conversation.media[0].width for row in rows]


@pytest.mark.parametrize(("root", "width"), [(".", 1), ("set", 2), ("set/labels", 3)])
def test_the_nearest_folder_that_has_the_pictures_is_the_root(source, root, width):
    copies = ["img/p.png", "set/img/p.png", "set/labels/img/p.png"][:width]
    put(source, {path: number for number, path in enumerate(copies, 1)})
    assert found(source, "img/p.png") == [width]
    assert open_source(source).inspect(SHARD).picture_root == root


def asking(**message):
    return [{"role": "user", "content": "q", **message}, {"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    ("name", "row", "columns"),
    [
        ("a.jsonl", {"messages": asking(content=[{"type": "image", "path": "p.png"}])}, {}),
        ("a.jsonl", {"messages": asking(images=["p.png"])}, {}),
        ("a.jsonl", {"messages": asking(), "PNG": "p.png"}, {}),
        ("a.jsonl", {"messages": asking(), "Image": "p.png"}, {}),
        ("a.jsonl", {"messages": asking(), "file_name": "p.png"}, {}),
        ("a.jsonl", {"messages": asking(), "scan": "p.png"}, {"images": "scan"}),
        ("a.csv", {"messages": json.dumps(asking(image="p.png")).replace("i", r"\u0069")}, {}),
    ],
)
def test_the_scan_finds_a_picture_however_a_row_names_it(source, name, row, columns):
    put(source, {"p.png": 3})
    write_rows(source / name, [row])
    (accepted,) = results(source, columns=columns)
    assert [picture.width for picture in accepted.conversation.media] == [3]


def test_a_shard_has_one_root_for_all_its_rows(source):
    put(source, {"a.png": 1, "b.png": 2, "c.png": 3, "set/labels/a.png": 4, "set/d.png": 5})
    assert found(source, "a.png", "b.png", "c.png", "d.png") == [1, 2, 3, "missing_image"]


def test_image_root_outranks_the_shards_folder(tmp_path, source):
    put(tmp_path, {"elsewhere/p.png": 1, "source/set/labels/p.png": 2})
    root = tmp_path / "elsewhere"
    assert found(source, "p.png", root / "p.png", image_root=str(root)) == [1, 1]


def test_any_path_may_end_inside_the_source_and_none_outside(tmp_path, source):
    put(tmp_path, {"source/set/p.png": 1, "p.png": 2, "source-2/p.png": 3})
    (source / "link.png").symlink_to(tmp_path / "p.png")
    picture = source / "set/p.png"
    inside = ["../p.png", "..\\p.png", picture, f"file://{picture}"]
    outside = ["../../../p.png", tmp_path / "source-2/p.png", source / "link.png"]
    assert found(source, *inside, *outside) == [1] * 4 + ["unsafe_image_path"] * 3


@pytest.mark.parametrize("folder", ["source/set/images", "images", "."])
def test_pictures_that_are_not_found_fail_the_shard_with_a_root_that_works(
    tmp_path, source, folder
):
    put(tmp_path / folder, {"coco/only-here.png": 1})
    with pytest.raises(ShardError, match=rf"^{SHARD} names pictures, such as 'coco/") as failure:
        found(source, "coco/only-here.png")
    suggested = re.search(r"set image_root=(.*)\.$", str(failure.value))[1]
    assert found(source, "coco/only-here.png", image_root=suggested) == [1]


def test_pictures_that_lie_nowhere_fail_the_shard(source):
    with pytest.raises(ShardError, match="Set image_root to the folder that its paths count from"):
        found(source, "nowhere/at-all.png")


def test_each_linked_dataset_has_its_own_pictures_and_no_others(tmp_path, source):
    put(tmp_path, {"one/img/p.png": 1, "two/img/p.png": 2, "p.png": 3})
    source.mkdir()
    for name, other in ("one", "two"), ("two", "one"):
        real = tmp_path / name
        (source / name.upper()).symlink_to(real)
        (real / "out.png").symlink_to(tmp_path / "p.png")
        paths = [
            "img/p.png",
            real / "img/p.png",
            "absent.png",
            "out.png",
            f"../{other.upper()}/img/p.png",
        ]
        write_rows(real / "labels/a.json", [said("q", "a", image=str(path)) for path in paths])
    widths = [getattr(r, "reason", None) or r.conversation.media[0].width for r in results(source)]
    refused = ["missing_image", "unsafe_image_path", "unsafe_image_path"]
    assert widths == [1, 1, *refused, 2, 2, *refused]


def test_a_linked_datasets_picture_counts_as_a_change(tmp_path, source):
    put(tmp_path, {"real/p.png": 1})
    source.mkdir()
    (source / "set").symlink_to(tmp_path / "real")
    write_rows(source / SHARD, [said("q", "a", image="p.png")])
    opened = open_source(source, tmp_path / "memo")
    before = opened.inspect(SHARD).pictures_sha256
    put(tmp_path, {"real/p.png": 2})
    assert opened.changed_at(SHARD) == (tmp_path / "real/p.png").stat().st_ctime
    assert opened.inspect(SHARD).pictures_sha256 != before


@pytest.mark.parametrize("other", ["source/other", "other"])
def test_another_datasets_pictures_are_never_suggested(tmp_path, source, other):
    put(tmp_path / other, {"img/theirs.png": 1})
    write_rows(tmp_path / other / "labels/a.json", [said("q", "a", image="img/theirs.png")])
    with pytest.raises(ShardError, match="Set image_root to the folder that its paths count from"):
        found(source, "img/theirs.png")


@pytest.mark.parametrize("typed", ["NFC", "NFD"])
@pytest.mark.parametrize(("folder", "name"), [("NFC", "NFD"), ("NFD", "NFD"), ("NFC", "NFC")])
def test_a_path_finds_its_file_in_another_unicode_normalisation(tmp_path, typed, folder, name):
    file = tmp_path / normalize(folder, "사진") / normalize(name, "café.png")
    file.parent.mkdir()
    file.write_bytes(png(size=(5, 7)))
    write_rows(tmp_path / "a.jsonl", [{"image": normalize(typed, "사진/café.png"), "text": "One."}])
    (found,) = results(tmp_path)
    assert found.conversation.media[0].width == 5
