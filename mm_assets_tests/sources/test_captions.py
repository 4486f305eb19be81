import fsspec
import pytest

from mm_assets import open_cache
from mm_assets_tests.kit.chats import MODELS
from mm_assets_tests.kit.corpus import png, questions, write_rows
from mm_assets_tests.kit.project import Project
from mm_assets_tests.kit.validation import open_source, results, spoken


def write(folder, files):
    """A number stands for a picture of that width."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png(size=(data, 32)) if isinstance(data, int) else data)
    return folder


def captions(found):
    return [(row.conversation.media[0].width, *row.conversation.messages[1].parts) for row in found]


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_each_picture_has_the_text_of_its_name_however_that_was_saved(tmp_path, scheme):
    files = {
        "10_cats/a.v1.png": 1,
        "10_cats/a.v1.txt": "\ufeffOne,\r\nand more.\r\n".encode(),
        "10_cats/b.JPG": 2,
        "10_cats/b.TXT": "Twö.".encode("utf-16"),
        "10_cats/c.png": 3,
        "10_cats/c.caption": b"3 cats",
        "10_cats/d.png": 4,
        "10_cats/d.png.txt": b"[Four]",
        "10_cats/\u00e9.png": 5,
        "10_cats/e\u0301.txt": b"Five.",
        "10_cats/README.txt": b"Cats.",
        "samples/a.png": 6,
    }
    write(tmp_path, files)
    if scheme:
        fsspec.filesystem("memory").put(f"{tmp_path}/", f"{scheme}{tmp_path}", recursive=True)
    expected = ["One,\nand more.", "Twö.", "3 cats", "[Four]", "Five."]
    for source in f"{scheme}{tmp_path}", f"{scheme}{tmp_path}/10_cats":
        assert captions(results(source)) == list(enumerate(expected, 1))


def test_a_picture_or_a_text_that_makes_no_caption_is_a_reject(tmp_path):
    (tmp_path / "secret").write_text("Outside.")
    texts = {"a": b"Fine.", "c": b"", "d": b"caf\xe9", "e": b"0 0.5 0.5 0.1 0.2\n", "g": b"Lost."}
    source = write(tmp_path / "data", {f"{stem}.png": 8 for stem in "abcdef"})
    write(source, {f"{stem}.txt": text for stem, text in texts.items()})
    (source / "f.txt").symlink_to(tmp_path / "secret")
    first, *others = spoken(results(source))
    assert first[1] == ("assistant", "Fine.")
    assert others[:4] == ["empty_text", "empty_text", "invalid_text", "empty_text"]
    assert others[4:] == ["empty_text", "missing_image"]


def test_texts_beside_the_pictures_of_other_rows_are_named_and_not_taught(tmp_path):
    write(tmp_path, {"scans/1.png": 8, "scans/1.txt": b"OCR"})
    write_rows(tmp_path / "rows.jsonl", questions(1))
    source = open_source(tmp_path)
    assert [shard.path for shard in source.shards()] == ["rows.jsonl"]
    assert list(source.skipped) == ["scans/*.txt"]


def test_the_json_beside_each_caption_is_no_lost_row(tmp_path):
    source = open_source(write(tmp_path, {"1.png": 8, "1.txt": b"One.", "1.json": b'{"key": 1}'}))
    assert [shard.path for shard in source.shards()] == ["*.txt"]
    assert source.skipped_rows() == {"1.json": ("default", 0)}


def test_a_folder_builds_and_follows_an_edited_caption(tmp_path):
    files = {"train/a.png": 40, "train/a.txt": b"A", "test/b.png": 64, "test/b.txt": b"B"}
    source, project = write(tmp_path / "data", files), Project(tmp_path, MODELS / "qwen3_vl")
    project.build(source=source)
    cache = open_cache(tmp_path / "store", split="test")
    assert (len(cache), len(cache.images(cache[0]))) == (1, 1)
    (source / "test/b.txt").write_text("Other words")
    project.build(source=source)
    assert len(open_cache(tmp_path / "store", split="test")[0]["input_ids"]) > len(
        cache[0]["input_ids"]
    )
