import base64
import json
import os

import pytest

from mm_assets.errors import ShardError
from mm_assets.io.local import LocalFolder
from mm_assets_tests.kit.corpus import ANSWER, QUESTION, png, write_lines, write_shard, zebra_row
from mm_assets_tests.kit.validation import open_source, reasons, results, samples

ROWS = [zebra_row(seed, answer=answer) for seed, answer in enumerate(["3.50", "7", "a\u2028é"])]
DRAWN = "reasoning_image_1"
PICTURE = f"images/1-1-{DRAWN}.png"


@pytest.fixture
def shard(tmp_path):
    return write_lines(tmp_path / "source" / "Maze" / "1.jsonl", ROWS)


def with_second_line(shard, **changes):
    lines = shard.read_text().splitlines()
    lines[1] = json.dumps(json.loads(lines[1]) | changes)
    shard.write_text("\n".join(lines))
    return shard


FORMS = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "joined files": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "unescaped": lambda text: text.replace("\\u2028\\u00e9", "\u2028é").encode(),
    "letter case": lambda text: text.replace(f'"{QUESTION}"', '" QUESTION "', 1).encode(),
    "numbers": lambda text: text.replace('"3.50"', "3.50").replace('"7"', "7").encode(),
    "windows paths": lambda text: text.replace("images/", ".\\\\images\\\\").encode(),
    "path in an object": lambda t: t.replace(f'"{PICTURE}"', f'{{"path": "{PICTURE}"}}').encode(),
    "extra": lambda t: t.replace("{", '{"\\ud83d": [1], "reasoning_image_2": NaN, ').encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them_give_the_samples_of_clean_parquet(tmp_path, shard, form):
    shard.write_bytes(FORMS[form](shard.read_text()))
    found = results(shard)
    assert samples(found) == samples(results(write_shard(tmp_path / "clean.parquet", ROWS)))
    assert [row.row for row in found] == [0, 1, 2]
    assert open_source(shard).inspect(shard.name).model_dump_json()


@pytest.mark.parametrize(
    ("line", "detail"),
    [
        (b'{"Question": "cut', "is not JSON: Unterminated string starting at column 14"),
        (b"[1]", "is a JSON array, not an object"),
        (b'{"Question": "caf\xe9"}', "is not UTF-8 at column 18"),
        (b'{"Question": "a", "Question": "b"}', "has the key 'Question' 2 times"),
    ],
)
def test_a_broken_line_is_a_reject_with_its_line_number(shard, line, detail):
    first, rest = shard.read_bytes().split(b"\n", 1)
    shard.write_bytes(b"\n".join([first, b"", line, rest]))
    found = results(shard)
    assert reasons(found) == [None, "broken_line", None, None]
    assert found[1].row == 1
    assert found[1].detail.startswith(f"line 3 {detail}")


@pytest.mark.parametrize("answer", ["half \ud83d", ["a"], {"a": 1}])
def test_an_answer_that_is_not_text_is_a_reject(shard, answer):
    found = results(with_second_line(shard, **{ANSWER: answer}))
    assert reasons(found) == [None, "invalid_text", None]


def test_a_row_is_found_by_its_number_past_blank_and_broken_lines(tmp_path):
    asked = [json.dumps({"query": f"Row {n}?", "answer": "So."}) for n in range(5)]
    lines = [asked[0], "", f" {asked[1]}", "\ufeff", "not JSON", " \t", asked[3], "", asked[4]]
    (file := tmp_path / "a.jsonl").write_text("\n".join(lines), encoding="utf-8")
    source = open_source(file)

    (row,) = source.rows(source.inspect(file.name), None, [4])

    assert (row.record.place, row.record.fields["query"]) == ("line 9", "Row 4?")


def test_a_json_document_is_not_mistaken_for_broken_lines(shard):
    shard.write_text(json.dumps([{QUESTION: "a"}], indent=2))
    with pytest.raises(ShardError, match="one whole object on each line"):
        results(shard)


@pytest.mark.parametrize(
    "path",
    [
        "../outside.png",
        "images\\..\\..\\outside.png",
        "{outside}",
        "file://{outside}",
        "C:\\outside.png",
        "https://user:secret@127.0.0.1/a.png?token=secret",
        "link.png",
        "linked/outside.png",
        "a\0.png",
        "\ud83d.png",
    ],
    ids=ascii,
)
def test_a_path_out_of_the_source_is_a_reject_and_is_never_opened(shard, monkeypatch, path):
    outside = shard.parent.parent / "outside.png"
    outside.write_bytes(png())
    (shard.parent / "link.png").symlink_to(outside)
    (shard.parent / "linked").symlink_to(outside.parent)
    opened, read = [], LocalFolder.read

    def watched(folder, name, start, end):
        opened.append(os.path.realpath(os.path.join(folder.location, name)))
        return read(folder, name, start, end)

    monkeypatch.setattr(LocalFolder, "read", watched)
    with_second_line(shard, **{DRAWN: path.format(outside=outside)})
    found = results(shard.parent)
    assert reasons(found) == [None, "unsafe_image_path", None]
    assert b"secret" not in found[1].detail.encode()
    assert str(shard) in opened
    assert str(outside) not in opened


@pytest.mark.parametrize("path", ["absent.png", "images", "pipe", "", "x" * 300, None, ["a.png"]])
def test_a_path_to_no_file_is_a_missing_image(shard, path):
    os.mkfifo(shard.parent / "pipe")
    found = results(with_second_line(shard, **{DRAWN: path}))
    assert reasons(found) == [None, "missing_image", None]


def test_a_picture_that_is_an_lfs_pointer_says_so(shard):
    (shard.parent / PICTURE).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in results(shard)[1].detail


def test_a_hugging_face_snapshot_reads_through_its_links(tmp_path, shard):
    source, repo = shard.parent.parent, tmp_path / "hub" / "datasets--lab--mazes"
    expected = results(source)
    for folder in (repo / "blobs", repo.parent / "blobs"):
        folder.mkdir(parents=True)
    for number, file in enumerate([path for path in source.rglob("*") if path.is_file()]):
        blob = file.rename(repo / "blobs" / str(number))
        if number % 2:
            blob.symlink_to(blob.rename(repo.parent / "blobs" / blob.name))
        link = repo / "snapshots" / "abc" / file.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    assert results(repo / "snapshots" / "abc") == expected


def test_facts_follow_the_pictures_bytes_and_not_their_place(tmp_path, shard):
    def inspect(folder):
        return open_source(folder, tmp_path / "memo").inspect("1.jsonl")

    picture = shard.parent / PICTURE
    first, original = inspect(shard.parent), picture.read_bytes()
    picture.write_bytes(png(99))
    assert (
        open_source(shard.parent, tmp_path / "memo").changed_at("1.jsonl")
        == picture.stat().st_ctime
    )
    changed = inspect(shard.parent)
    picture.unlink()
    assert len({f.pictures_sha256 for f in (first, changed, inspect(shard.parent))}) == 3
    picture.write_bytes(original)
    assert inspect(shard.parent.rename(tmp_path / "moved")) == first


def test_a_picture_that_changes_during_a_build_is_caught(shard):
    source = open_source(shard)
    facts = source.inspect(shard.name)
    rows = source.rows(facts, None, [1])
    row = next(rows)
    (shard.parent / PICTURE).write_bytes(png(99))
    for step in (lambda: row.image_bytes(DRAWN), rows.__next__, source.rows(facts, None).__next__):
        with pytest.raises(ShardError, match=r"picture .*changed during the build"):
            step()


def test_bytes_in_a_cell_outrank_its_path(shard):
    expected = results(shard)
    data = base64.encodebytes((shard.parent / PICTURE).read_bytes()).decode()
    (shard.parent / PICTURE).write_bytes(png(99))
    assert results(with_second_line(shard, **{DRAWN: {"bytes": data, "path": PICTURE}})) == expected


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (None, None),
        ("", "missing_image"),
        ("\x89PNG", "undecodable_image"),
        ([137, 80], "undecodable_image"),
    ],
)
def test_a_cells_path_is_used_only_where_its_bytes_are_null(shard, data, reason):
    found = results(with_second_line(shard, **{DRAWN: {"bytes": data, "path": PICTURE}}))
    assert reasons(found) == [None, reason, None]


def test_a_signed_url_is_not_remembered(tmp_path, shard):
    with_second_line(shard, **{DRAWN: "s3://pictures/a.png?Signature=hunter2"})
    open_source(shard, tmp_path / "memo").inspect(shard.name)
    kept = b"".join(path.read_bytes() for path in (tmp_path / "memo").rglob("*") if path.is_file())
    assert b"images/1-0-" in kept
    assert b"hunter2" not in kept
