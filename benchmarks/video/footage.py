"""720p clips as x264 writes them: High profile, three B-frames, about 2.5 Mbit/s, 30 a second.

Encoding a minute would take as long as a build, so clips are joined from a few encoded shots. Each
clip opens with a second of its own, and so is no copy of another.
"""

import io
import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

WIDTH, HEIGHT, FPS = 1280, 720, 30
_X264 = {"preset": "veryfast", "x264-params": "bitrate=2500:ref=3:scenecut=0:stitchable=1"}


def _shot(seed: int, frames: int) -> bytes:
    """One keyframe, then a pan over a textured scene, with things that move across it and grain."""
    draw, size = np.random.default_rng(seed), (2 * WIDTH, 2 * HEIGHT)

    def layer(across: int) -> np.ndarray:
        noise = draw.integers(0, 256, (across * 9 // 16, across), np.uint8)
        return np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC))

    scene = layer(16) // 2 + layer(96) // 4 + layer(640) // 8
    tints = [96 + layer(16)[::2, ::2] // 4 for _ in range(2)]
    grain = draw.integers(0, 6, (2 * HEIGHT, WIDTH), np.uint8)
    with av.open(data := io.BytesIO(), "w", "mp4") as out:
        stream = out.add_stream("libx264", FPS, _X264, width=WIDTH, height=HEIGHT)
        stream.codec_context.gop_size = frames
        for n in range(frames):
            x, y, top = 3 * n % WIDTH, n % HEIGHT, draw.integers(HEIGHT)
            light = scene[y : y + HEIGHT, x : x + WIDTH] + grain[top : top + HEIGHT]
            for k in range(4):
                left = (200 * k + (5 + 2 * k) * n) % (WIDTH - 160)
                light[170 * k : 170 * k + 160, left : left + 160] = scene[-160:, k : k + 160]
            colours = (t[y // 2 :, x // 2 :][: HEIGHT // 2, : WIDTH // 2] for t in tints)
            planes = np.concatenate([light, *(one.reshape(-1, WIDTH) for one in colours)])
            out.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        out.mux(stream.encode(None))
    return data.getvalue()


def write_source(folder: Path, clips: int, seconds: int, gop: int) -> Path:
    """A row for each clip. `gop` is the number of frames from one keyframe to the next."""
    folder.mkdir()
    whole, rest = divmod((seconds - 1) * FPS, gop)
    shots, rows = [_shot(0, gop)] * whole + ([_shot(1, rest)] if rest else []), []
    for number in range(clips):
        _join([_shot(2 + number, FPS), *shots], folder / f"{number}.mp4")
        turns = {"user": f"<video>What happens in clip {number}?", "assistant": "Things drift."}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        rows.append(json.dumps({"messages": messages, "video": f"{number}.mp4"}) + "\n")
    (folder / "rows.jsonl").write_text("".join(rows))
    return folder


def _join(shots: list[bytes], path: Path) -> None:
    with av.open(path, "w") as out:
        elapsed = Fraction(0)
        for shot in shots:
            with av.open(io.BytesIO(shot)) as part:
                own = part.streams.video[0]
                stream = out.streams[0] if elapsed else out.add_stream_from_template(own)
                shift = int(elapsed / own.time_base)
                for packet in (one for one in part.demux(own) if one.size):
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    out.mux(packet)
                elapsed += Fraction(own.frames, FPS)
