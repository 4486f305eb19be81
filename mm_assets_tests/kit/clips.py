"""Clips whose frames show their own number, in a way that survives any codec and resizing."""

import io
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import wraps
from pathlib import Path

import av
import numpy as np
from PIL import Image

_BITS = 16
_QUICK = {
    # With AVX-512, x264 otherwise writes other bytes each time.
    "libx264": {"preset": "veryfast", "x264opts": "cpu-independent=1"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
    "libsvtav1": {"preset": "12", "svtav1-params": "lp=1"},
}


def frame(number, size=(96, 64), seed=0):
    """The top half has the number's bits as two rows of blocks. The rest drifts, by `seed`."""
    width, height = size
    bits = (number >> np.arange(_BITS) & 1).reshape(2, -1).astype(np.uint8) * 255
    top = Image.fromarray(bits).resize((width, height // 2), Image.Resampling.NEAREST)
    colours = np.random.default_rng(seed).integers(0, 256, (3, 6, 3), np.uint8)
    rest = Image.fromarray(colours).resize((width, height - height // 2))
    return np.concatenate([np.asarray(top.convert("RGB")), np.roll(rest, number, 1)])


def number_of(pixels):
    height, width = np.shape(pixels)[:2]
    rows, columns = height * np.array([1, 3]) // 8, width * np.arange(1, _BITS, 2) // _BITS
    bits = np.asarray(pixels)[rows[:, None], columns].mean(-1).ravel() > 127
    return int((bits << np.arange(_BITS)).sum())


def numbers_of(frames):
    return list(map(number_of, frames))


def _on_its_own_thread(write):
    """Under root, SVT-AV1 gives its caller real-time priority, which later tests would inherit."""

    @wraps(write)
    def waited_for(*arguments, **options):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(write, *arguments, **options).result()

    return waited_for


@_on_its_own_thread
def write_clip(
    path,
    frames=40,
    fps=10,
    size=(96, 64),
    *,
    seed=0,
    codec="libx264",
    gop=12,
    pix_fmt="yuv420p",
    options=None,
    container=None,
    milliseconds=None,
    rotation=0,
    mirrored=False,
):
    """`milliseconds` gives each frame's time. `container` holds the muxer's options."""
    path, rate = Path(path), Fraction(fps).limit_denominator(1001)
    path.parent.mkdir(parents=True, exist_ok=True)
    tick = Fraction(1, 1000) if milliseconds else 1 / rate
    with av.open(path, "w", container_options=container or {}) as out:
        stream = out.add_stream(codec, rate, _QUICK.get(codec, {}) | (options or {}))
        (stream.width, stream.height), stream.pix_fmt = size, pix_fmt
        context = stream.codec_context
        context.gop_size, context.thread_count, context.time_base = gop, 1, tick
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number, stamp in enumerate(milliseconds or range(frames)):
            picture = av.VideoFrame.from_ndarray(frame(number, size, seed), "rgb24")
            picture.pts, picture.time_base = stamp, tick
            out.mux(stream.encode(picture))
        out.mux(stream.encode(None))
    return path


def png(number, size=(96, 64), seed=0):
    Image.fromarray(frame(number, size, seed)).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def write_frames(folder, frames=6, size=(96, 64), seed=0):
    """Named 0.png, 1.png and so on, so that 10.png sorts right only in natural order."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [Path(folder, f"{number}.png") for number in range(frames)]
    for number, path in enumerate(paths):
        path.write_bytes(png(number, size, seed))
    return paths


def decode_all(path):
    """Every frame, as PyAV plainly gives it."""
    with av.open(path) as clip:
        return np.stack([one.to_ndarray(format="rgb24") for one in clip.decode(video=0)])


def asked(clip, question="What happens?", answer="It counts.", **more):
    """A row about one clip."""
    turns = [("user", f"<video>{question}"), ("assistant", answer)]
    messages = [{"role": role, "content": content} for role, content in turns]
    return {"messages": messages, "videos": [clip], **more}


def spoil(path, keyframe):
    """Damages the inside of that keyframe, counted from 0, so that only decoding shows it."""
    with av.open(path) as clip:
        packet = bytes([one for one in clip.demux(video=0) if one.is_keyframe][keyframe])
    data = Path(path).read_bytes()
    pieces = (packet[start : start + 24] for start in range(len(packet) // 2, len(packet), 8))
    unique = (one for one in pieces if data.count(one) == 1)
    spoilt = (data.replace(one, b"\x00\x00\x03\x00\x00\x03" * 4) for one in unique)
    # By chance, some damage is a valid stream.
    Path(path).write_bytes(next(filter(_shows_damage, spoilt)))


def _shows_damage(data):
    with av.open(io.BytesIO(data)) as clip:
        codec = clip.streams.video[0].codec_context
        codec.options, codec.thread_count = {"err_detect": "explode"}, 1
        try:
            return any(one.is_corrupt for one in clip.decode(video=0))
        except av.FFmpegError:
            return True
