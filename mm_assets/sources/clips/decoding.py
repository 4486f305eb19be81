"""Decodes the frames that are asked for, and as few others as the codec allows.

`_plainly` decodes from the start, and is what a frame number means. `_by_seeking` must give the
same frames, and hands over to `_plainly` at the first thing that it does not expect.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import BinaryIO, NamedTuple, Self

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType, VideoFrame
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from mm_assets.errors import RowRejected
from mm_assets.sources.clips.limits import MOST_PIXELS, require_within
from mm_assets.sources.clips.packets import damaged, demuxed, opened, scan, stamp_of
from mm_assets.sources.clips.timeline import Timeline

Alive = Callable[[], None]
"""Called for each packet, to show that the decoder does not hang."""

_SKIPPING = ("h264", "mpeg2video")
"""In these, no picture depends on one that is marked as no reference. In HEVC one may."""
_WORTH_A_SEEK = 300  # packets
_MOST_UNSHOWN = 2
"""Packets in a row that may give no picture, such as a second field or a hidden reference."""


class _Unexpected(Exception):
    pass


def survey(file: BinaryIO, alive: Alive) -> Iterator[tuple[Timeline, np.ndarray]]:
    """The timeline, and the first frame."""
    timeline, doubtful = scan(file, alive)
    if doubtful:
        list(_plainly(file, timeline, [len(timeline.packet_of) - 1], alive))
    (first,) = _frames(file, timeline, [0], alive)
    require_within(first.width * first.height, MOST_PIXELS, "pixels in a frame")
    turn = _Turn.of(first)
    sha256 = hashlib.sha256(f"{timeline.sha256} {tuple(turn)}".encode()).hexdigest()
    yield replace(timeline, sha256=sha256), turn.upright(first.to_ndarray(format="rgb24"))


def pictures(
    file: BinaryIO, alive: Alive, timeline: Timeline, ranks: Sequence[int]
) -> Iterator[np.ndarray]:
    """Upright RGB, of the first picture's size. `ranks` rise."""
    # The first picture also gives the decoder whatever only the first packet says of the stream.
    frames = _frames(file, timeline, sorted({0, *ranks}), alive)
    first, converter = next(frames), VideoReformatter()
    turn = _Turn.of(first)
    for frame in chain([first] if ranks[0] == 0 else [], frames):
        rgb = converter.reformat(frame, first.width, first.height, "rgb24", threads=1)
        yield turn.upright(rgb.to_ndarray())


class _Turn(NamedTuple):
    swaps: bool = False
    down: int = 1
    across: int = 1

    @classmethod
    def of(cls, frame: VideoFrame) -> Self:
        """A display matrix takes (x, y) to (ax + cy, bx + dy), so it may mirror as well as turn."""
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        down, across = (b, c) if (swaps := abs(b) > abs(a)) else (d, a)
        return cls(swaps, -1 if down < 0 else 1, -1 if across < 0 else 1)

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if self.swaps else pixels
        return np.ascontiguousarray(pixels[:: self.down, :: self.across])


def _frames(
    file: BinaryIO, timeline: Timeline, ranks: Sequence[int], alive: Alive
) -> Iterator[VideoFrame]:
    given = 0
    if timeline.stamped:
        with suppress(_Unexpected, av.FFmpegError):
            for frame in _by_seeking(file, timeline, ranks, alive):
                given += 1
                yield frame
            return
    # From the first rank again, since damage may show only after the frames that it spoilt.
    for number, frame in enumerate(_plainly(file, timeline, ranks, alive)):
        if number >= given:
            yield frame


def _plainly(
    file: BinaryIO, timeline: Timeline, ranks: Sequence[int], alive: Alive
) -> Iterator[VideoFrame]:
    times, waiting = timeline.stamps[timeline.packet_of], list(reversed(ranks))
    rank, held = -1, None

    def broken() -> RowRejected:
        seconds = np.searchsorted(timeline.on_screen, rank + 1) / timeline.fps
        return damaged(f"it is damaged at about {seconds:.1f} s, where a frame does not decode")

    def decoded(container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame]:
        for index, packet in enumerate(demuxed(container, stream)):
            if not waiting:
                break
            alive()
            if index >= timeline.keys[0]:
                packet.pts = int(timeline.stamps[index])
                yield from stream.decode(packet)
        # Damage in a picture that is shown later may have spoilt those before it.
        yield from stream.decode(None)

    with opened(file) as (container, stream):
        try:
            for frame in decoded(container, stream):
                if timeline.stamped and (frame.pts is None or frame.pts < times[0]):
                    continue
                now = rank + 1
                if timeline.stamped:
                    now = int(np.searchsorted(times, frame.pts or 0, "right")) - 1
                if frame.is_corrupt or (waiting and not 0 <= now - rank <= 1 + _MOST_UNSHOWN):
                    raise broken()
                while waiting and waiting[-1] <= now:
                    yield frame if waiting.pop() == now or held is None else held
                rank, held = now, frame
        except av.FFmpegError as error:
            raise broken() from error
    for wanted in reversed(waiting):
        if held is None or wanted - rank > _MOST_UNSHOWN:
            raise broken()
        yield held


def _by_seeking(
    file: BinaryIO, timeline: Timeline, ranks: Sequence[int], alive: Alive
) -> Iterator[VideoFrame]:
    wanted = timeline.packet_of[list(ranks)].tolist()
    waiting, chosen = timeline.stamps[wanted[::-1]].tolist(), set(wanted)
    with opened(file) as (container, stream):
        codec, reader = stream.codec_context, _Reader(container, stream, timeline, alive)

        def decoded(start: int, last: int) -> Iterator[VideoFrame]:
            for index, packet in reader.packets(start, last):
                if codec.name in _SKIPPING:
                    codec.skip_frame = "DEFAULT" if index == start or index in chosen else "NONREF"
                yield from stream.decode(packet)
            yield from stream.decode(None)
            codec.flush_buffers()

        for start, last in _runs(timeline, wanted):
            # A container also marks as keyframes the places where a gradual refresh begins.
            is_sound, key = start == timeline.keys[0], timeline.stamps[start]
            for frame in decoded(start, last):
                if frame.pts is None or frame.pts < key:
                    continue
                is_sound = is_sound or (frame.pts == key and frame.pict_type == PictureType.I)
                if frame.is_corrupt or frame.interlaced_frame or not is_sound:
                    raise _Unexpected
                if waiting and frame.pts > waiting[-1]:
                    raise _Unexpected
                if waiting and frame.pts == waiting[-1]:
                    waiting.pop()
                    yield frame
    if waiting:
        raise _Unexpected


def _runs(timeline: Timeline, wanted: Sequence[int]) -> list[list[int]]:
    """The first and the last packet of each stretch that must be decoded."""
    runs: list[list[int]] = []
    for start, packet in sorted((timeline.start_of(packet), packet) for packet in wanted):
        if runs and start <= runs[-1][1] + 1:
            runs[-1][1] = max(runs[-1][1], packet)
        else:
            runs.append([start, packet])
    return runs


class _Reader:
    """Gives packets by their place in the file. A seek is only a hint, so it checks each one."""

    def __init__(
        self, container: InputContainer, stream: VideoStream, timeline: Timeline, alive: Alive
    ) -> None:
        self._container, self._stream, self._timeline = container, stream, timeline
        self._alive, self._next, self._packets = alive, 0, demuxed(container, stream)

    def packets(self, start: int, last: int) -> Iterator[tuple[int, av.Packet]]:
        stamps, sizes = self._timeline.stamps, self._timeline.sizes
        if start - self._next > _WORTH_A_SEEK:
            # Early, since some containers seek by the time of decoding.
            self._container.seek(int(stamps[start - 32]), stream=self._stream)
            self._packets = demuxed(self._container, self._stream)
        index = start
        for packet in self._packets:
            self._alive()
            stamp = stamp_of(packet, self._container)
            if stamp == stamps[index] and packet.size == sizes[index]:
                packet.pts = stamp
                yield index, packet
                self._next = index = index + 1
                if index > last:
                    return
            elif index > start:
                break
        raise _Unexpected
