import gzip
import io
import json
import random
import tarfile

import pytest

from mm_assets.errors import ShardError
from mm_assets.io.local import LocalFolder
from mm_assets_tests.kit.corpus import png, tar_of
from mm_assets_tests.kit.validation import results, spoken

NARROW, WIDE = png(size=(1, 8)), png(size=(2, 8))


def read(tmp_path, members):
    (tmp_path / "a.tar").write_bytes(tar_of(members))
    return results(tmp_path, caption_prompt="Say.")


def captioned(text):
    return [("user", 0, "Say."), ("assistant", text)]


def widths(found):
    return [[image.width for image in row.conversation.media] for row in found]


def test_neighbours_with_one_stem_make_a_row(tmp_path):
    origin = {"caption": "One.", "image": "crawl/photo.jpg", "width": 640}
    members = {
        "./v1.0/a.json": json.dumps(origin).encode(),
        "./v1.0/._a.png": b"a resource fork",
        "./v1.0/a.png": NARROW,
        "./v1.0/a.txt": b"One.\n",
        f"{'long' * 40}/a.JPG": WIDE,
        f"{'long' * 40}/a.txt": "\ufeffTwö.\r\n".encode(),
    }
    found = read(tmp_path, members)
    assert spoken(found) == [captioned("One."), captioned("Twö.")]
    assert widths(found) == [[1], [2]]
    assert found[0].conversation.metadata == {"width": 640}


def test_the_json_orders_the_pictures_that_it_names(tmp_path):
    row = {"question": "q", "answer": "a", "images": ["0.right.png", "left.png"]}
    members = {"0.left.png": NARROW, "0.right.png": WIDE, "0.json": json.dumps(row).encode()}
    assert widths(read(tmp_path, members)) == [[2, 1]]


def test_a_bad_sample_is_rejected_alone(tmp_path):
    members = {
        "0.txt": b"No picture.",
        "1.png": WIDE,
        "1.txt": b"Broken.",
        "1.json": b"{",
        "2.png": WIDE,
        "2.txt": b"A film.",
        "2.mp4": b"?",
        "3.png": WIDE,
        "4.png": WIDE,
        "4.txt": b"Sound.",
    }
    rejects = ["missing_image", "broken_line", "undecodable_video", "empty_text"]
    assert spoken(read(tmp_path, members)) == [*rejects, captioned("Sound.")]


@pytest.mark.parametrize(
    "spoil",
    [lambda data: data[:4096], lambda data: data[:4096] + b"junk" * 128 + data[4608:]],
    ids=["cut between two files", "damaged header"],
)
def test_a_tar_that_seems_to_end_early_fails(tmp_path, spoil):
    # Each file takes a block of 512 bytes, after one for its header.
    whole = tar_of({f"{n}.{kind}": NARROW[:500] for n in range(4) for kind in ("png", "txt")})
    (tmp_path / "a.tar").write_bytes(spoil(whole))
    with pytest.raises(ShardError, match=r"^a\.tar is truncated, damaged"):
        results(tmp_path)


def test_a_gzipped_tar_is_not_unpacked_again_for_each_sample(tmp_path, monkeypatch):
    noise = random.Random(0)
    members = {f"{n}.{kind}": noise.randbytes(20_000) for n in range(50) for kind in ("png", "txt")}
    size = (tmp_path / "a.tar.gz").write_bytes(gzip.compress(tar_of(members), 1))
    read, lengths = LocalFolder.read, []
    monkeypatch.setattr(
        LocalFolder, "read", lambda s, p, a, b: lengths.append(b - a) or read(s, p, a, b)
    )
    assert len(results(tmp_path)) == 50
    assert sum(lengths) < 8 * size


@pytest.mark.parametrize(
    "names", ["a.png b.txt b.png a.txt", "a.png b.png a.txt b.txt", "a.png a.txt a.png a.txt"]
)
def test_files_that_lie_apart_from_their_stem_or_are_repeated_fail_the_shard(tmp_path, names):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in names.split():
            header = tarfile.TarInfo(name)
            header.size = len(WIDE)
            tar.addfile(header, io.BytesIO(WIDE))
    with pytest.raises(ShardError, match=r"^a\.tar has its files out of order: 'a\..*--sort=name"):
        results(tmp_path)


def sample(suffixes, **texts):
    """Each picture is as wide as its place in `suffixes`, from 1."""
    pictures = {f"a.{s}": png(size=(n, 8)) for n, s in enumerate(suffixes.split(), 1)}
    return pictures | {f"a.{suffix}": text.encode() for suffix, text in texts.items()}


@pytest.mark.parametrize(
    ("suffixes", "places", "shown"),
    [
        ("1.png 10.png 2.jpg", 0, [1, 3, 2]),
        ("frame10.png frame9.png png", 3, [2, 1, 3]),
        ("before.png after.png", 0, [1, 2]),
        ("mask.png png", 0, [2]),
        ("depth_0.png jpg seg.PNG", 1, [2]),
        ("png mask.png", 2, [1, 2]),
        ("png zoom.png", 2, [1, 2]),
        ("mask.png", 0, [1]),
    ],
)
def test_unnamed_pictures_go_in_natural_order_without_annotations(
    tmp_path, suffixes, places, shown
):
    row = json.dumps({"question": "<image>" * places + "q", "answer": "a"})
    assert widths(read(tmp_path, sample(suffixes, json=row))) == [shown]


@pytest.mark.parametrize("other", ["edges.png", "png"])
def test_a_second_picture_of_unknown_use_is_named_and_not_shown(tmp_path, other):
    (found,) = read(tmp_path, sample(f"jpg {other}", txt="One."))
    assert f"'{other}'" in found.detail


def test_a_named_text_is_a_field(tmp_path):
    members = sample("png") | {"a.question.txt": b"q\n", "a.answer.json": b'"a"', "a.json": b"{}"}
    assert spoken(read(tmp_path, members)) == [[("user", 0, "q"), ("assistant", "a")]]


def test_members_named_like_fields_are_read_and_never_override_the_json(tmp_path):
    members = {"0.png": NARROW, "0.question": b"q", "0.answer": b"a", "0.cls": b"3"}
    members |= {"1.json": b'{"question": "q", "answer": "a"}', "1.answer.txt": b"b"}
    kept, twice = read(tmp_path, members)
    assert spoken([kept, twice]) == [[("user", 0, "q"), ("assistant", "a")], "broken_line"]
    assert kept.conversation.metadata == {"cls": "3"}
