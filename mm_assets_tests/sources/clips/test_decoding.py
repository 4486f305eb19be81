"""Frames are held to PyAV's plain decoding of every frame, and to the numbers that they show."""

import io
import random
from fractions import Fraction

import av
import numpy as np
import pytest

from mm_assets.conversation import Media
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.clips import decoding, kind, packets
from mm_assets_tests.kit import clips
from mm_assets_tests.kit.clips import decode_all, numbers_of, write_clip

X265 = "log-level=none:pools=none:"
KINDS = {
    "b-pyramid.mp4": {"options": {"x264-params": "bframes=5:b-adapt=0:ref=4"}},
    "open-gop.mp4": {"options": {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}},
    "open-gop.ts": {"options": {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}},
    "refresh.mkv": {"options": {"x264-params": "intra-refresh=1:bframes=0"}},
    "interlaced.mov": {"options": {"x264-params": "interlaced=1"}},
    "fragments.mp4": {"container": {"movflags": "frag_keyframe+empty_moov"}},
    "ntsc.mkv": {"fps": Fraction(30000, 1001)},
    "ten-bit.mp4": {"pix_fmt": "yuv420p10le"},
    "odd-size.mp4": {"pix_fmt": "yuv444p", "size": (97, 65)},
    "b-frames.avi": {"options": {"x264-params": "bframes=3:b-adapt=0"}},
    "h264.flv": {},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": X265 + "open-gop=1:b-adapt=0"}},
    "layers.mkv": {"codec": "libx265", "options": {"x265-params": X265 + "temporal-layers=3"}},
    "vp8.webm": {"codec": "libvpx"},
    "vp9.webm": {"codec": "libvpx-vp9", "size": (99, 67)},
    "av1.mp4": {"codec": "libsvtav1"},
    "mpeg4.avi": {"codec": "mpeg4"},
    "mpeg4-b.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg4-b.mp4": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg2.ts": {"codec": "mpeg2video", "fps": 25, "options": {"bf": "2"}},
    "mpeg2.mpg": {"codec": "mpeg2video", "fps": 25, "options": {"bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "prores.mov": {"codec": "prores", "pix_fmt": "yuv422p10le"},
    "wmv.wmv": {"codec": "wmv2"},
    "moving.gif": {"codec": "gif", "pix_fmt": "rgb8"},
}


def opened(path):
    return io.BytesIO(path.read_bytes())


def facts(path, **timing):
    return kind.describe(opened(path), Media("", kind="video", **timing), Settings())


def loaded(path, numbers, **more):
    with kind.load(opened(path), {"frames": list(numbers), **more}) as frames:
        return np.stack(list(frames))


def everything(path):
    return loaded(path, range(facts(path).frames))


def refusal(path):
    with pytest.raises(RowRejected) as caught:
        everything(path)
    return f"{caught.value.reason}: {caught.value.detail}"


def remuxed(sources, path, change=lambda number, packet: True, **options):
    """`change` may alter each packet, and says whether to keep it."""
    with av.open(path, "w", **options) as out:
        for number, source in enumerate(sources):
            with av.open(source) as clip:
                own = clip.streams.video[0]
                stream = out.streams[0] if number else out.add_stream_from_template(own)
                for packet in clip.demux(own):
                    if packet.size and change(number, packet):
                        packet.stream = stream
                        out.mux(packet)
    return path


@pytest.mark.parametrize("name", KINDS)
def test_chosen_frames_are_those_of_a_plain_decode(tmp_path, name):
    path = write_clip(tmp_path / name, 75, **KINDS[name])
    plain, found, draw = decode_all(path), facts(path), random.Random(name)
    assert numbers_of(plain) == list(range(75))
    assert (found.frames, found.height, found.width) == plain.shape[:3]
    assert found.fps == pytest.approx(float(KINDS[name].get("fps", 10)), rel=1e-6)
    choices = [sorted(draw.choices(range(75), k=draw.choice([1, 1, 2, 5, 20]))) for _ in range(12)]
    for numbers in [range(75), [74], [9, 3, 9], *choices]:
        np.testing.assert_array_equal(loaded(path, numbers), plain[list(numbers)], str(numbers))


def counting(path, numbers):
    """In this process: the frames, and how many packets were read for them."""
    file, read = opened(path), []
    timeline, _ = packets.scan(file, lambda: None)
    frames = list(decoding.pictures(file, lambda: read.append(1), timeline, numbers))
    return numbers_of(frames), len(read)


@pytest.mark.parametrize(
    "name", ["open-gop.mp4", "open-gop.ts", "ntsc.mkv", "fragments.mp4", "mpeg4.avi", "vp9.webm"]
)
def test_far_frames_are_sought(tmp_path, name):
    path = write_clip(tmp_path / name, 1000, **KINDS[name] | {"size": (32, 16)})
    shown, read = counting(path, [491, 999])
    assert shown == [491, 999]
    assert read < 250


def test_an_edit_list_hides_frames(tmp_path):
    def earlier(_, packet):
        packet.pts, packet.dts = packet.pts - 7 * packet.duration, packet.dts - 7 * packet.duration
        return True

    path = remuxed([write_clip(tmp_path / "whole.mp4")], tmp_path / "cut.mp4", earlier)
    assert numbers_of(decode_all(path)) == numbers_of(everything(path)) == list(range(7, 40))
    assert numbers_of(loaded(path, [1, 20])) == [8, 27]


def test_a_recording_that_begins_between_keyframes_starts_at_the_next(tmp_path):
    whole = write_clip(tmp_path / "whole.ts", **KINDS["open-gop.ts"])
    order = iter(range(40))
    path = remuxed([whole], tmp_path / "late.ts", lambda *_: next(order) > 4)
    assert numbers_of(everything(path)) == list(range(12, 40))


def test_a_cut_into_matroska_starts_at_its_keyframe(tmp_path):
    """As `ffmpeg -ss -c copy` cuts where pictures lead their keyframe, which x265's do."""
    order = iter(range(40))

    def cut(_, packet):
        packet.pts, packet.dts = (t - 17 * packet.duration for t in (packet.pts, packet.dts))
        return next(order) >= 9

    whole = write_clip(tmp_path / "whole.mp4", **KINDS["open-gop.mp4"])
    path = remuxed([whole], tmp_path / "cut.mkv", cut)
    assert numbers_of(decode_all(path)) == numbers_of(everything(path)) == list(range(12, 40))
    assert numbers_of(loaded(path, [1, 20])) == [13, 32]


def test_joined_streams_whose_times_and_size_start_over(tmp_path):
    parts = [write_clip(tmp_path / "a.ts", 20), write_clip(tmp_path / "b.ts", 15, size=(192, 96))]
    (path := tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = everything(path)
    assert frames.shape == (35, 64, 96, 3)
    assert numbers_of(frames) == [*range(20), *range(15)]
    assert facts(path).fps == 10


def test_stamps_in_the_order_of_decoding_are_not_trusted(tmp_path):
    def made_up(_, packet):
        packet.pts = packet.dts = packet.dts + 2 * packet.duration
        return True

    source = write_clip(tmp_path / "a.mp4", **KINDS["b-pyramid.mp4"])
    path = remuxed([source], tmp_path / "copied.mp4", made_up)
    for number in (1, 2, 14, 39):
        assert numbers_of(loaded(path, [number])) == [number]


def test_parameters_that_change_once_hold_for_later_keyframes(tmp_path):
    first = write_clip(tmp_path / "a.mp4", 24, options={"qp": "30"})
    # Its first packet alone carries its own parameters, as in a file that an editor joined.
    later = write_clip(tmp_path / "b.mp4", 48, options={"qp": "20"})
    with av.open(later) as clip:
        header = clip.streams[0].codec_context.extradata
    end = 8 + int.from_bytes(header[6:8])
    units = header[8:end], header[end + 3 :][: int.from_bytes(header[end + 1 : end + 3])]
    path = tmp_path / "both.mp4"
    with av.open(path, "w") as out, av.open(first) as one, av.open(later) as other:
        stream = out.add_stream_from_template(one.streams[0])
        for number, clip in enumerate((one, other)):
            for index, old in enumerate(p for p in clip.demux() if p.size):
                added = units if (number, index) == (1, 0) else ()
                new = av.Packet(b"".join(len(u).to_bytes(4) + u for u in added) + bytes(old))
                new.pts, new.dts = (t + 24 * number * old.duration for t in (old.pts, old.dts))
                new.stream, new.time_base, new.is_keyframe = stream, old.time_base, old.is_keyframe
                out.mux(new)
    plain = decode_all(path)
    assert numbers_of(plain) == [*range(24), *range(48)]
    np.testing.assert_array_equal(loaded(path, [61]), plain[[61]])
    assert packets.scan(opened(path), lambda: None)[0].keys.tolist() == [0, 12, 24]


def test_a_variable_rate_gives_what_is_on_screen(tmp_path):
    times = [0, 100, 200, 300, 1000, 1100, 1800, 1900]
    path = write_clip(tmp_path / "a.mkv", milliseconds=times)
    found = facts(path)
    assert (found.frames, found.fps) == (8, 4)
    # At 0, 250, 500 ms and so on.
    assert numbers_of(everything(path)) == [0, 2, 3, 3, 4, 5, 5, 5]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation_is_applied(tmp_path, turns, mirrored):
    path = write_clip(tmp_path / "a.mp4", 3, rotation=90 * turns, mirrored=mirrored)
    # FFmpeg counts degrees counterclockwise, and mirrors after it has turned.
    upright = np.rot90(decode_all(path), turns, (1, 2))[:, :, :: -1 if mirrored else 1]
    np.testing.assert_array_equal(everything(path), upright)
    assert (facts(path).height, facts(path).width) == upright.shape[1:3]


def with_cover(path, moving):
    with av.open(path, "w") as out:
        cover = out.add_stream("mjpeg", 1, width=32, height=32, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic
        sound = out.add_stream("aac", 8000, layout="mono")
        stream = moving and out.add_stream("mpeg4", 10, width=96, height=64)
        out.mux([*cover.encode(av.VideoFrame.from_ndarray(clips.frame(9))), *cover.encode()])
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        out.mux([*sound.encode(silence), *sound.encode()])
        for number in range(5) if moving else ():
            out.mux(stream.encode(av.VideoFrame.from_ndarray(clips.frame(number))))
    return path


def test_cover_art_and_sound_are_not_the_clip(tmp_path):
    assert numbers_of(everything(with_cover(tmp_path / "a.mp4", True))) == list(range(5))
    assert refusal(with_cover(tmp_path / "b.mp4", False)) == "undecodable_video: it has no picture"


@pytest.mark.parametrize(
    ("start", "end", "shown"),
    [(1, 3, range(10, 30)), (0.3, 0.7, range(3, 7)), (3.55, 99, range(36, 40)), (None, 0.01, [0])],
)
def test_a_range_counts_from_its_own_first_frame(tmp_path, start, end, shown):
    path = write_clip(tmp_path / "a.mp4")
    found = facts(path, start=start, end=end)
    assert numbers_of(loaded(path, range(found.frames), range=[start, end])) == list(shown)


def test_pixels_are_known_in_another_container_and_not_when_turned(tmp_path):
    path = write_clip(tmp_path / "a.mp4")
    same = remuxed([path], tmp_path / "a.mkv")
    others = [write_clip(tmp_path / "b.mp4", rotation=180), write_clip(tmp_path / "c.mp4", 39)]
    assert facts(path).pixels_sha256 == facts(same).pixels_sha256
    assert len({facts(one).pixels_sha256 for one in (path, *others)}) == 3


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "fragments.mp4"])
def test_a_truncated_file_is_refused_by_its_packets(tmp_path, name):
    first = {"container": {"movflags": "faststart"}} if name == "a.mp4" else KINDS.get(name, {})
    data = (path := write_clip(tmp_path / name, 100, **first)).read_bytes()
    for share in (0.7, 0.8):
        path.write_bytes(data[: int(len(data) * share)])
        with pytest.raises(RowRejected, match="truncated"):
            facts(path)


@pytest.mark.parametrize("name", ["b-pyramid.mp4", "hevc.mp4", "vp9.webm", "ntsc.mkv"])
def test_a_hole_in_mid_file_is_refused_by_its_packets(tmp_path, name):
    data = bytearray((path := write_clip(tmp_path / name, 200, **KINDS[name])).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 1500] = bytes(1500)
    path.write_bytes(data)
    with pytest.raises(RowRejected, match="damaged"):
        facts(path)


@pytest.mark.parametrize("name", ["b-pyramid.mp4", "b-frames.avi", "mpeg4.avi", "mpeg2.ts"])
def test_damage_within_a_picture_costs_only_the_frames_that_need_it(tmp_path, name):
    path = write_clip(tmp_path / name, **KINDS[name])
    plain = decode_all(path)
    clips.spoil(path, keyframe=2)
    assert facts(path).frames == 40
    np.testing.assert_array_equal(loaded(path, [2, 7]), plain[[2, 7]])
    with pytest.raises(RowRejected, match="damaged at about") as caught:
        loaded(path, [2, 30])
    seconds = float(caught.value.detail.split()[5])
    assert seconds * facts(path).fps == pytest.approx(24, abs=5)


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile {}\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_refused_though_what_it_names_is_sound(tmp_path, text):
    named = write_clip(tmp_path / "a.ts")
    (path := tmp_path / "list.m3u8").write_text(text.format(named))
    with path.open("rb") as file, pytest.raises(RowRejected, match="a playlist"):
        kind.describe(file, Media(""), Settings())


def test_what_is_no_clip_says_so(tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(path)
    path.write_bytes(clips.png(0))
    assert "none of the formats" in refusal(path)


def test_limits(tmp_path):
    day = write_clip(tmp_path / "a.mkv", milliseconds=[0, 25 * 3600 * 1000])
    assert refusal(day) == "video_too_large: it has 90,000 seconds; the limit is 86,400"
    with av.open(huge := tmp_path / "b.avi", "w") as out:
        stream = out.add_stream("mjpeg", 1, width=9000, height=9000, pix_fmt="yuvj420p")
        packet = av.Packet(b"never decoded")
        packet.stream, packet.pts, packet.dts = stream, 0, 0
        out.mux(packet)
    assert refusal(huge).startswith("video_too_large: it has 81,000,000 pixels in a frame")


@pytest.fixture
def videos(conformance):
    if not (folder := conformance.parent / "videos").is_dir():
        pytest.skip("needs the sample clips")
    return folder


def test_the_odd_files(videos):
    odd = videos / "odd"

    def colours(frames):
        return "".join("rgb"[channel] for channel in frames[:, 32, 32].argmax(1))

    for name in ("plain.mp4", "no-frame-count.mkv", "late-start.ts"):
        frames = everything(odd / name)
        assert (frames.shape, facts(odd / name).fps) == ((40, 64, 96, 3), 10)
        assert colours(frames) == "r" * 20 + "b" * 20
        assert frames[:, 1, 1].min() > 240
    turned = everything(odd / "rotated.mp4")
    assert turned.shape == (40, 96, 64, 3)
    assert turned[:, -2, 1].min() > 240
    varied = facts(path := odd / "variable-rate.mp4")
    seconds = np.arange(varied.frames) / varied.fps
    assert colours(everything(path)) == "".join("r" if at < 1 else "b" for at in seconds)
    assert seconds[-1] > 9
    assert len(loaded(odd / "one-frame.mp4", [0, 0])) == 2
    causes = {"truncated": "truncated", "sound-only": "no picture", "playlist": "playlist"}
    for name, cause in causes.items():
        with pytest.raises(RowRejected, match=cause):
            facts(odd / f"{name}.mp4")


@pytest.mark.slow
def test_real_clips(videos):
    paths = [*videos.glob("asl/*/*.mkv"), *videos.glob("llamafactory/data/*/*")]
    assert len(paths) == 15
    for path in paths:
        plain, found = decode_all(path), facts(path)
        with av.open(path) as clip:
            assert (found.frames, found.fps) == (len(plain), float(clip.streams[0].average_rate))
        numbers = sorted(random.Random(path.name).sample(range(len(plain)), 8))
        np.testing.assert_array_equal(loaded(path, numbers), plain[numbers])
