"""Each way in which a row may hold a clip, down to the frames that it stands for."""

import base64
import gzip
import hashlib
import json
import os
import shutil
import tracemalloc

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_assets.conversation import Stretch
from mm_assets.errors import ShardChanged, ShardError
from mm_assets.sources.clips import kind
from mm_assets.sources.pictures import files
from mm_assets.sources.validation import Reject
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.clips import asked, numbers_of, png, write_clip, write_frames
from mm_assets_tests.kit.corpus import tar_of, write_rows
from mm_assets_tests.kit.dataset_hub import hub  # noqa: F401
from mm_assets_tests.kit.validation import open_source, partitions, reasons, results, spoken

A, B = list(range(12)), list(range(5))


@pytest.fixture
def folder(tmp_path):
    write_clip(tmp_path / "source/a.mp4", len(A))
    write_clip(tmp_path / "source/b.mkv", len(B))
    write_frames(tmp_path / "source/frames", 11)
    return tmp_path / "source"


@pytest.fixture
def read(folder):
    def validated(*rows, name="rows.jsonl", **settings):
        return results(write_rows(folder / name, rows), **settings)

    return validated


def shown(location, **settings):
    """For each row, the numbers on all the frames of each of its clips."""
    source, found = open_source(location, **settings), []
    rows = (row for facts in partitions(source) for row in source.rows(facts, None))
    for row, valid in zip(rows, results(location, **settings), strict=True):
        assert not isinstance(valid, Reject), valid
        found.append([])
        for clip in (one for one in valid.conversation.media if one.kind == "video"):
            wanted = {
                "frames": range(clip.frames),
                "range": [clip.start, clip.end],
                "fps": clip.fps,
            }
            with kind.load(row.open_recorded(clip.key, clip.sha256), wanted) as frames:
                found[-1].append(numbers_of(frames))
    return found


def part(**keys):
    return {"type": "video", **keys}


def text(words):
    return {"type": "text", "text": words}


def test_every_spelling_of_one_exchange_is_one_conversation(folder, read):
    encoded = base64.b64encode((folder / "a.mp4").read_bytes()).decode()
    llava = [{"from": "human", "value": "<image>\nq"}, {"from": "gpt", "value": "a"}]
    own = {"role": "user", "content": "q", "videos": ["a.mp4"]}
    rows = [
        said("<video>q", "a", videos=["a.mp4"]),
        said("<video>\nq", "a", video="a.mp4", video_id="x", video_name="a.mp4", fps="N/A"),
        said("q", "a", video_path="./a.mp4", video_url="https://example.invalid/v.mp4"),
        said("q", "a", video=encoded),
        said("q", "a", video=f"data:video/mp4;base64,{encoded}"),
        said("q", "a", video={"bytes": None, "path": "a.mp4"}, video_start=0),
        said([part(video="a.mp4"), text("q")], "a"),
        said([part(path="a.mp4"), text("q")], "a", videos=["a.mp4"]),
        said([{"type": "video_url", "video_url": {"url": "file://a.mp4"}}, text("q")], "a"),
        said([{"video": "a.mp4", "text": "q"}], "a"),
        said([part(), text("q")], "a", videos=["a.mp4"]),
        {"messages": [own, {"role": "assistant", "content": "a"}]},
        {"conversations": llava, "video": "a.mp4"},
        {"question": "q", "answer": "a", "video": "a.mp4"},
        {"question": "q", "answer": "a", "file_name": "a.mp4"},
        {"texts": [{"user": "q", "assistant": "a"}], "videos": ["a.mp4"]},
    ]
    found = [one for row in rows for one in read(row)]
    assert spoken(found) == [[("user", 0, "q"), ("assistant", "a")]] * len(rows)
    assert len({one.conversation.content_id for one in found}) == 1
    (clip,) = found[0].conversation.media
    assert (clip.kind, clip.width, clip.height, clip.frames, clip.fps) == ("video", 96, 64, 12, 10)
    assert clip.sha256 == hashlib.sha256((folder / "a.mp4").read_bytes()).hexdigest()


def test_pictures_and_clips_keep_their_own_order(folder, read):
    media = {"images": ["frames/3.png"], "videos": ["b.mkv", "a.mp4"]}
    rows = [
        said("<video> or <image>?", "a", "And <video>?", "The <video> tag.", **media),
        said([part(index=1), {"type": "image"}, part(index=0), text("q")], "a", **media),
        said("q", "a", **media),
    ]
    chats = [row.conversation.as_json()["messages"] for row in read(*rows)]
    assert [[[p["type"] for p in turn["content"]] for turn in chat[::2]] for chat in chats] == [
        [["video", "text", "image", "text"], ["text", "video", "text"]],
        [["video", "image", "video", "text"]],
        [["image", "video", "video", "text"]],
    ]
    assert shown(folder / "rows.jsonl") == [[B, A], [A, B], [B, A]]


def test_captions_and_preferences(read):
    assert spoken(read({"video": "a.mp4", "caption": "<video> It counts."})) == [
        [("user", 0, "Describe this video."), ("assistant", "It counts.")]
    ]
    pair = {"prompt": "<video>q", "chosen": "a", "rejected": "b", "videos": ["a.mp4"]}
    good, bad = read(pair, pair | {"rejected": [part(video="b.mkv")]})
    assert (good.conversation.messages[0].clips, good.conversation.rejected[0].parts) == (
        (0,),
        ("b",),
    )
    assert bad.detail == "a reply of a preference pair holds a picture or a clip"


def test_lists_and_folders_of_frames(folder, read):
    (folder / "frames/notes.txt").write_text("No frame.")
    (folder / "frames/._1.png").write_text("A resource fork.")
    names = [f"frames/{number}.png" for number in range(11)]
    rows = [
        asked("frames", fps=5),
        said("q", "a", video=names, fps="30000/1001"),
        said([part(video=names, fps=4, video_start=1, video_end=2), text("q")], "a", fps=9),
        asked([names[7], base64.b64encode(png(2, (192, 96))).decode()]),
    ]
    clips = [row.conversation.media[0] for row in read(*rows)]
    assert [one.fps for one in clips] == [5, 30000 / 1001, 4, 2]
    assert clips[0].sha256 == clips[1].sha256 == clips[2].sha256 != clips[3].sha256
    assert shown(folder / "rows.jsonl") == [[A[:11]], [A[:11]], [[4, 5, 6, 7]], [[7, 2]]]
    assert read(rows[3], video_fps=8)[0].conversation.media[0].fps == 8


def test_clips_with_a_text_each(tmp_path):
    for name, frames in ("a.MP4", len(A)), ("b.mkv", len(B)):
        write_clip(tmp_path / name, frames)
    (tmp_path / "c.png").write_bytes(png(0))
    for name in "a.txt", "b.mkv.txt", "c.txt":
        (tmp_path / name).write_text(f"It is {name[0]}.")
    assert shown(tmp_path) == [[], [A], [B]]
    assert spoken(results(tmp_path))[1:] == [
        [("user", 0, "Describe this video."), ("assistant", f"It is {stem}.")] for stem in "ab"
    ]


def test_a_part_may_ask_for_the_rate_that_is_set(folder, read):
    write_clip(folder / "c.gif", codec="gif", pix_fmt="rgb8")
    parts = [part(video=name, fps=fps) for name in ("a.mp4", "c.gif") for fps in (1.0, 2)]
    found = read(*(said([one, text("q")], "a") for one in parts), video_fps=1)
    assert reasons(found) == [None, "unread_field"] * 2
    assert found[0].conversation.media[0].fps == 10
    assert "set video_fps=2," in found[1].detail


def test_a_full_disk_is_not_taken_for_damage(folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    padded(folder / "a.mp4", 5 * 2**20)
    row = {"question": "q", "answer": "a", "video": (folder / "a.mp4").read_bytes()}
    pq.write_table(pa.Table.from_pylist([row]), folder / "rows.parquet")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", full)
        with pytest.raises(ShardError, match=r"No space left.*TMPDIR"):
            results(folder / "rows.parquet")
    assert shown(folder / "rows.parquet") == [[A]]


def test_ranges(folder, read):
    rows = [
        asked("a.mp4", video_start=0.2, video_end=0.5),
        asked("a.mp4", video_start="00:01"),
        said([part(video="a.mp4", video_end=0.4), text("q")], "a", video_start=0.1, video_end=1),
    ]
    found = read(*rows)
    assert shown(folder / "rows.jsonl") == [[[2, 3, 4]], [[10, 11]], [[1, 2, 3]]]
    assert found[0].fields_id != found[1].fields_id
    read(asked("a.mp4", until=0.2))
    assert shown(folder / "rows.jsonl", columns={"video_end": "until"}) == [[[0, 1]]]


def test_a_bad_row_is_rejected_alone(folder, read):
    (folder / "frames/4.png").write_bytes(png(4)[:200])
    write_clip(folder.parent / "outside.mp4")
    (folder / "linked").mkdir()
    (folder / "linked/0.png").symlink_to(write_frames(folder.parent / "others", 1)[0])
    cases = [
        (asked("a.mp4"), None),
        (asked("gone.mp4"), "missing_video"),
        (asked(["frames/0.png", "frames/gone.png"]), "missing_video"),
        (asked(None), "missing_video"),
        (asked("frames"), "undecodable_video"),
        (asked("../outside.mp4"), "unsafe_image_path"),
        (asked("linked"), "unsafe_image_path"),
        (asked("https://example.invalid/a.mp4"), "web_address"),
        (asked("a.mp4", video_start=1.2), "invalid_video_range"),
        (asked("a.mp4", video_start=1, video_end=1), "invalid_video_range"),
        (asked("a.mp4", video_end="soon"), "invalid_video_range"),
        (asked(["frames/0.png"], fps=0), "invalid_video_range"),
        (said("<video>q", "a"), "placeholder_mismatch"),
        (said("<video><video>q", "a", video="a.mp4"), "placeholder_mismatch"),
        (said([part(), text("q")], "a"), "placeholder_mismatch"),
        (said("q", "<video>", video="a.mp4"), "unsupported_media"),
        (said("q", [part(video="a.mp4")]), "unsupported_media"),
        (asked("a.mp4", audio="a.wav"), "unsupported_media"),
        (asked("a.mp4", second_video="b.mkv"), "unsupported_media"),
        (said([part(video="a.mp4", fps=1), text("q")], "a"), "unread_field"),
        (said([part(video="a.mp4", nframes=8), text("q")], "a"), "unread_field"),
    ]
    assert reasons(read(*(row for row, _ in cases))) == [reason for _, reason in cases]


def test_the_video_feature_of_datasets(folder, monkeypatch):
    monkeypatch.chdir(folder)
    padded(folder / "a.mp4", 5 * 2**20)
    datasets = pytest.importorskip("datasets")
    cells = [{"bytes": (folder / "a.mp4").read_bytes(), "path": "x.mp4"}, {"path": "b.mkv"}]
    table = datasets.Dataset.from_dict({"question": ["q"] * 2, "answer": ["a"] * 2, "video": cells})
    table.cast_column("video", datasets.Video(decode=False)).to_parquet(folder / "rows.parquet")
    assert shown(folder / "rows.parquet") == [[A], [B]]
    source = open_source(folder / "rows.parquet")
    row, _ = source.rows(*partitions(source), None)
    assert isinstance(row.record.fields["video"]["bytes"], Stretch)
    table.rename_column("video", "extra").to_parquet(folder / "rows.parquet")
    assert reasons(results(folder / "rows.parquet")) == ["unsupported_media"] * 2


@pytest.mark.parametrize("name", ["rows.tar", "rows.tar.gz"])
def test_members_of_a_tar(folder, name):
    a, b = ((folder / one).read_bytes() for one in ("a.mp4", "b.mkv"))
    samples = [
        (said("q", "a", video="crawl/17.mp4"), {"mp4": a}),
        (said("q", "a", videos=["1.y.mkv", "x.mp4"]), {"x.mp4": a, "y.mkv": b}),
        (said("q", "a", video=["2.1.png", "2.0.png"]), {"0.png": png(0), "1.png": png(1)}),
        (said([part(video="3.mkv"), text("q")], "a"), {"mkv": b}),
    ]
    members = {
        f"{number}.{suffix}": data
        for number, (row, own) in enumerate(samples)
        for suffix, data in {"json": json.dumps(row).encode(), **own}.items()
    }
    (folder / name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(tar_of(members)))
    assert shown(folder / name) == [[A], [B, A], [[1, 0]], [B]]
    assert {one.kind for row in results(folder / name) for one in row.conversation.media} == {
        "video"
    }


def padded(path, size):
    """An MP4 may end in a box of nothing, which takes no room on the disk."""
    with path.open("ab") as file:
        file.write(size.to_bytes(4) + b"free")
    os.truncate(path, path.stat().st_size + size - 8)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.tar", "rows.tar.gz"])
def test_a_large_clip_is_neither_refused_nor_held(folder, name, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_PICTURE", 2**20)
    padded(folder / "a.mp4", 40 * 2**20)
    write_rows(folder / "rows.jsonl", [asked("a.mp4")])
    members = {"0.mp4": (folder / "a.mp4").read_bytes(), "0.txt": b"It counts."}
    (folder / "rows.tar").write_bytes(tar_of(members))
    (folder / "rows.tar.gz").write_bytes(gzip.compress(tar_of(members), 1))
    tracemalloc.start()
    try:
        assert shown(folder / name) == [[A]]
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()


def test_a_file_past_the_limit_is_refused_unread(folder, read):
    os.truncate(folder / "a.mp4", 129 * 2**30)
    assert reasons(read(asked("a.mp4"), asked("b.mkv"))) == ["video_too_large", None]


def test_a_changed_clip_changes_its_partition(folder):
    def facts():
        members = {"0.mp4": (folder / "a.mp4").read_bytes(), "0.txt": b"It counts."}
        (folder / "rows.tar").write_bytes(tar_of(members))
        return [(one.sha256, one.pictures_sha256) for one in partitions(open_source(folder))]

    write_rows(folder / "rows.jsonl", [asked("a.mp4"), asked("frames")])
    first = facts()
    assert facts() == first
    (folder / "frames/11.png").write_bytes(png(11))
    second = facts()
    assert (second[0] != first[0], second[1]) == (True, first[1])
    write_clip(folder / "a.mp4", len(A), seed=1)
    assert all(map(tuple.__ne__, facts(), second))


def test_a_clip_that_changes_while_it_is_open_is_no_reject(folder):
    source = open_source(write_rows(folder / "rows.jsonl", [asked("a.mp4")]))
    (row,) = source.rows(*partitions(source), None)
    file = row.open(*row.conversation().media)
    write_clip(folder / "a.mp4", 3)
    with pytest.raises(ShardChanged, match=r"a\.mp4"), kind.load(file, {"frames": [1]}) as frames:
        list(frames)


@pytest.mark.parametrize(
    "place", ["memory", pytest.param("s3", marks=pytest.mark.slow), "hub", "image_root"]
)
def test_other_places_give_what_a_folder_gives(folder, place, request):
    rows = write_rows(folder / "rows.jsonl", [asked("a.mp4"), asked("frames")])
    padded(folder / "a.mp4", 5 * 2**20)
    members = {"0.mp4": (folder / "a.mp4").read_bytes(), "0.txt": b"It counts."}
    (folder / "rows.tar").write_bytes(tar_of(members))
    if place == "image_root":
        moved = rows.rename(folder.parent / "rows.jsonl")
        assert shown(moved, image_root=str(folder)) == [[A], [A[:11]]]
        return
    if place == "hub":
        request.getfixturevalue("hub").publish("lab/clips", folder)
        url = "hf://datasets/lab/clips"
    else:
        url = request.getfixturevalue("s3_url") if place == "s3" else f"memory:/{folder}"
        for file in filter(os.path.isfile, folder.rglob("*")):
            fsspec.filesystem(place).pipe_file(
                f"{url}/{file.relative_to(folder)}", file.read_bytes()
            )
    assert shown(url) == [[A], [A[:11]], [A]]
    assert results(url) == results(folder)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_a_video_field_that_is_false_names_no_clip(read, name):
    row = {"question": "q", "answer": "a", "video": False, "file_name": None}
    found = read(row, row | {"file_name": "a.mp4"}, name=name)
    assert [one[0] for one in spoken(found)] == [("user", "q"), ("user", 0, "q")]


def test_a_range_that_is_not_read_is_warned_of(read):
    def warnings(row, **settings):
        return read(row, **settings)[0].conversation.warnings

    row = said("q", "a", video="a.mp4", start_time=0.2, end_time=0.8)
    assert warnings(row) == ("unread_clip_range",)
    assert warnings(row, columns={"video_start": "start_time", "video_end": "end_time"}) == ()
    assert warnings(row, ignore_fields=["*_time"]) == ()
    assert warnings(row | {"video": None}) == ()
    assert warnings(row, columns={"video_start": "start_time"}) == ("unread_clip_range",)
