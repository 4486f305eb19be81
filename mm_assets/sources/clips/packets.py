"""Opens a clip, and reads from its packets all that they prove without being decoded."""

import hashlib
import io
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, BinaryIO, NoReturn

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from mm_assets.errors import RowRejected
from mm_assets.io.folder import LFS_POINTER
from mm_assets.sources.clips import limits
from mm_assets.sources.clips.limits import require_within
from mm_assets.sources.clips.timeline import Timeline, paced

# Each holds its own pictures and their times. No playlist is among them.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,ivf,mxf"
_STREAMED = ("mpegts", "mpeg")
"""These are made to be cut and joined, so their headers and their seams prove nothing."""
_UNSTAMPED = ("avi", "asf")
"""These say only when a packet is decoded."""
_NO_STAMP = -(2**63)
_EMPTY_MPEG4_PICTURE = 8  # bytes
_STILL = Disposition.attached_pic | Disposition.timed_thumbnails


def damaged(detail: str) -> RowRejected:
    return RowRejected("undecodable_video", detail)


@contextmanager
def opened(file: BinaryIO) -> Iterator[tuple[InputContainer, VideoStream]]:
    def refuse(*_: Any) -> NoReturn:
        raise damaged("it refers to another file, which is never opened")

    file.seek(0)
    if file.read(len(LFS_POINTER)) == LFS_POINTER:
        raise damaged('a Git LFS pointer; run "git lfs pull"')
    file.seek(0)
    bounded = {"max_pixels": str(2 * limits.MOST_PIXELS)}
    allowed = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    try:
        container = av.open(
            file, "r", None, bounded, allowed, metadata_errors="replace", io_open=refuse
        )
    except (av.FFmpegError, OSError) as error:
        raise damaged(
            "it is truncated, damaged, a playlist, or in none of the formats MP4, MOV, Matroska, "
            "WebM, AVI, MPEG, FLV, WMV, Ogg, GIF, IVF and MXF"
        ) from error
    with container:
        moving = [one for one in container.streams.video if not one.disposition & _STILL]
        if not moving:
            raise damaged("it has no picture")
        stream = max(moving, key=lambda one: bool(one.disposition & Disposition.default))
        if (codec := stream.codec_context) is None:
            raise damaged("its codec is one that FFmpeg cannot decode")
        require_within(codec.width * codec.height, limits.MOST_PIXELS, "pixels in a frame")
        # H.264 marks each picture that it had to patch up, and would explode at harmless faults.
        codec.options = bounded | ({} if codec.name == "h264" else {"err_detect": "explode"})
        # Clips are decoded side by side, and threads would make the finding of damage a race.
        codec.thread_count = 1
        yield container, stream


def stamp_of(packet: av.Packet, container: InputContainer) -> int | None:
    return packet.dts if container.format.name in _UNSTAMPED else packet.pts


def scan(file: BinaryIO, alive: Callable[[], None]) -> tuple[Timeline, bool]:
    """Also whether a packet looks wrong in a way that only decoding can judge."""
    with opened(file) as (container, stream):
        kind, codec, tick = container.format.name, stream.codec_context, stream.time_base
        assert tick
        if kind not in _STREAMED:
            require_within((container.duration or 0) / av.time_base, limits.MOST_SECONDS, "seconds")
            require_within(stream.frames, limits.MOST_FRAMES, "frames")
        look, doubtful = _framing(codec.name, codec.extradata), False
        digest, table = hashlib.sha256(codec.extradata or b""), array("q")
        for packet in _packets(container, stream, alive):
            stamp, dts = stamp_of(packet, container), packet.dts
            table.extend(_NO_STAMP if one is None else one for one in (stamp, dts))
            table.extend((packet.size, packet.duration or 0, packet.is_keyframe, packet.is_discard))
            digest.update(data := memoryview(packet))
            is_whole, brings = look(data)
            doubtful = doubtful or packet.is_corrupt or not is_whole
            table.extend((packet.is_corrupt, brings or packet.has_sidedata("new_extradata")))
        _require_stated_size(file, kind)
        stamps, dts, sizes, durations, keys, hidden, cut, news = np.array(table).reshape(-1, 8).T
        _require_no_loss(dts, cut)
        if not keys.any():
            raise damaged("it has no keyframe" if len(keys) else "it has no picture")
        nominal = stream.guessed_rate or stream.average_rate
        # Once the parameters have changed, a keyframe that does not repeat them is no way in.
        changed = np.cumsum(news) > news[: keys.argmax() + 1].sum()
        keys = np.flatnonzero((keys > 0) & ((news > 0) | ~changed))
        shown = (hidden == 0) & (np.arange(len(stamps)) >= keys[0])
        if kind.startswith("matroska") and stamps[keys[0]] != _NO_STAMP:
            # A cut leaves pictures that lead its first keyframe. Their times, below 0, are lost.
            after = stamps[keys[0] + 1 :]
            leading = np.flatnonzero(np.cumprod(after == _NO_STAMP))
            after[leading] = leading - len(leading)
        starts_over = kind in _STREAMED and (np.diff(dts[dts != _NO_STAMP]) < 0).any()
        if starts_over or (stamps == _NO_STAMP).any():
            # Times are missing or start over, so only the codec's own rate is left.
            stamps, durations, stamped = np.arange(len(stamps)), np.ones_like(stamps), False
            tick = 1 / (nominal or Fraction(25))
        else:
            # A decoder that reorders, under stamps that never do, may be under made-up stamps.
            honest = not codec.has_b_frames or (np.diff(stamps) < 0).any()
            stamped = bool(honest) and len(np.unique(stamps)) == len(stamps)
            shown &= stamps >= stamps[keys[0]]
        if stamped and codec.name == "mpeg4":
            shown &= sizes > _EMPTY_MPEG4_PICTURE
    if not shown.any():
        raise damaged("it has no picture")
    order = np.flatnonzero(shown)[np.argsort(stamps[shown], kind="stable")]
    fps, on_screen = paced(stamps[order], max(int(durations[order[-1]]), 0), tick, nominal)
    require_within(len(order) / fps, limits.MOST_SECONDS, "seconds")
    digest.update(f"{fps:.3f}".encode() + order[on_screen].astype("<i8").tobytes())
    found = fps, on_screen, order, stamps.copy(), sizes.astype(np.int32), keys, stamped
    return Timeline(*found, digest.hexdigest()), doubtful


def _packets(
    container: InputContainer, stream: VideoStream, alive: Callable[[], None]
) -> Iterator[av.Packet]:
    """A demuxer skips damage and stops at a cut without failing, and tells only its log."""
    kind, count, index = container.format.name, 0, stream.index
    is_cut = False
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as log:
            for packet in demuxed(container):
                alive()
                is_cut = is_cut or packet.is_corrupt
                if packet.stream_index == index:
                    require_within(count := count + 1, limits.MOST_FRAMES, "frames or more")
                    yield packet
    finally:
        av.logging.set_level(None)
    if kind in _STREAMED:
        return
    listed = sum(1 for one in stream.index_entries if one.size) if kind[:3] in ("mov", "avi") else 0
    if count < listed:
        raise damaged(
            f"it is truncated or damaged: {count - is_cut:,} of its {listed:,} frames are there"
        )
    said = [text.strip() for _, name, text in log if name == kind]
    if is_cut or said:
        raise damaged(f"it is truncated or damaged ({said[0][:100] if said else 'a part is cut'})")


def demuxed(container: InputContainer, *streams: VideoStream) -> Iterator[av.Packet]:
    """Without the empty packets that PyAV ends on. It fails there if a stream began mid-file."""
    try:
        yield from (packet for packet in container.demux(*streams) if packet.size)
    except IndexError:
        return


def _framing(codec: str, header: bytes | None) -> Callable[[memoryview], tuple[bool, bool]]:
    """Tells whether a packet looks whole, and whether it brings parameters for the decoder.

    In MP4 and Matroska, H.264 and HEVC give each unit's length, and those must add up.
    """
    at = {"h264": 4, "hevc": 21}.get(codec)
    if not (at and header and header[0] == 1 and len(header) > at):
        return lambda data: (any(data[:64]), False)
    width = (header[at] & 3) + 1
    mask, parameters = (0x1F, (7, 8)) if codec == "h264" else (0x7E, (33 << 1, 34 << 1))

    def look(data: memoryview) -> tuple[bool, bool]:
        end, brings = 0, False
        while end + width < len(data) and (length := int.from_bytes(data[end : end + width])):
            brings = brings or data[end + width] & mask in parameters
            end += width + length
        return end == len(data), brings

    return look


def _require_no_loss(dts: np.ndarray, cut: np.ndarray) -> None:
    """A transport stream marks its seams as it marks losses, but only a loss leaves a gap."""
    known = dts != _NO_STAMP
    steps = np.diff(dts[known])
    for at in np.flatnonzero(cut[known]) if len(steps) else ():
        if steps[max(at - 2, 0) : at + 2].max() > 1.5 * np.median(steps[max(at - 50, 0) : at + 50]):
            raise damaged("it is damaged, and has lost frames")


def _require_stated_size(file: BinaryIO, kind: str) -> None:
    """An AVI starts with its size, and each box of an MP4 does."""
    size, end = file.seek(0, io.SEEK_END), 0
    if kind == "avi":
        file.seek(4)
        end = (int.from_bytes(file.read(4), "little") + 1) % 2**32  # All ones if it was streamed.
    while kind.startswith("mov") and end < size:
        file.seek(end)
        head = file.read(16)
        length = int.from_bytes(head[8:] if head[:4] == b"\0\0\0\1" else head[:4])
        # Some cameras append what is no box.
        if length < 8 or (end + length > size and head[4:8] not in (b"moov", b"moof", b"mdat")):
            return
        end += length
    if size < end:
        raise damaged(f"it is truncated, to {size:,} bytes")
