"""A source of rows about clips, and copies of clips as a transcoder makes them."""

import math
from fractions import Fraction

import av

from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.clips import asked, write_clip, write_frames

ALL_TRAIN = {"test_fraction": 0, "validation_fraction": 0}
MIXED = [
    said("Count.", "1, 2."),
    said("<image>And?", "So.", images=["0.png"]),
    asked("0.mp4"),
    said("<video><image>Alike?", "No.", videos=["1.mp4"], images=["1.png"], video_start=2.5),
    said("<video><video>Alike?", "No.", videos=["0.mp4", "2.mp4"]),
    asked("frames", fps=3),
]
_CLIPS = {}
"""Each is encoded once in a run."""


class ClipChats(Chats):
    """Its source also has `0.mp4` and so on, each 4 s at 10 frames a second."""

    def __init__(self, folder, model, clips=3):
        super().__init__(folder, model)
        for number in range(clips):
            path = self.source / f"{number}.mp4"
            if number not in _CLIPS:
                _CLIPS[number] = write_clip(path, seed=number).read_bytes()
            path.write_bytes(_CLIPS[number])

    def mixed(self):
        """With the rows `MIXED`, which have two pictures and four distinct clips."""
        write_frames(self.source / "frames", 6, seed=7)
        return self.write("a.jsonl", MIXED)


def transcode(source, target, codec="libx264", shrink=1, fps=None, **options):
    """As FFmpeg's filters do, a new frame is the last old one whose time rounds to its own."""
    with av.open(source) as clip:
        rate, frames = clip.streams.video[0].average_rate, list(clip.decode(video=0))
    fps = Fraction(fps or rate).limit_denominator(1001)
    target.parent.mkdir(parents=True, exist_ok=True)
    with av.open(target, "w") as out:
        quick = {"preset": "ultrafast"} if codec == "libx264" else {}
        stream = out.add_stream(codec, fps, quick | options)
        size = [side // shrink // 2 * 2 for side in (frames[0].width, frames[0].height)]
        (stream.width, stream.height), stream.pix_fmt = size, "yuv420p"
        for number in range(round(len(frames) / rate * fps)):
            old = frames[min(len(frames), math.ceil((number + 0.5) * rate / fps)) - 1]
            new = old.reformat(*size, "yuv420p")
            new.pts, new.time_base, new.pict_type = number, 1 / fps, 0
            out.mux(stream.encode(new))
        out.mux(stream.encode(None))
    return target


def remux(source, target):
    """The same packets in another container."""
    with av.open(source) as clip, av.open(target, "w") as out:
        stream = out.add_stream_from_template(clip.streams.video[0])
        for packet in (one for one in clip.demux(video=0) if one.size):
            packet.stream = stream
            out.mux(packet)
    return target
