"""Runs the decoder in a process of its own, so that a crash or a hang costs one clip.

The decoder opens no file. It asks for the clip's bytes over a socket, and sends back frames.
A reject lasts, so what the machine did to a decoder is an error and never a reject.
"""

import atexit
import io
import mmap
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from mm_assets.conversation import Stretch
from mm_assets.errors import RowRejected, WorkerError
from mm_assets.sources.clips.files import ClipFile

PATIENCE = 30.0
"""Seconds of CPU time in which a decoder must get through a packet. Waiting does not count."""
SILENCE = 300.0
"""Seconds by the clock, for a decoder that hangs without working."""
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_AMPLE_BYTES = 2**30
_READ_SIZE = 2**18
_COMMAND = "from mm_assets.sources.clips.process import serve; serve()"


class _Lost(Exception):
    """The decoder is gone, or silent."""


class _Channel:
    def __init__(self, end: socket.socket) -> None:
        self.end = end

    def wait_at_most(self, seconds: float) -> None:
        """Not `settimeout`, under which a frame would come in many small reads."""
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            span = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
            self.end.setsockopt(socket.SOL_SOCKET, option, span)

    def send(self, *message: Any) -> None:
        large: list[pickle.PickleBuffer] = []
        pieces = [memoryview(pickle.dumps(message, 5, buffer_callback=large.append))]
        pieces += [one.raw() for one in large]
        try:
            self.end.sendall(struct.pack(f"{len(pieces) + 1}q", len(pieces), *map(len, pieces)))
            for piece in pieces:
                self.end.sendall(piece)
        except OSError as error:
            raise _Lost from error

    def receive(self) -> Any:
        (count,) = struct.unpack("q", self._take(8))
        first, *large = map(self._take, struct.unpack(f"{count}q", self._take(8 * count)))
        return pickle.loads(first, buffers=large)

    def _take(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        try:
            while rest and (got := self.end.recv_into(rest, 0, socket.MSG_WAITALL)):
                rest = rest[got:]
        except OSError as error:
            raise _Lost from error
        if rest:
            raise _Lost
        return data


class _Decoder:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _COMMAND, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | paths | {"OPENBLAS_NUM_THREADS": "1"},
                # Ctrl-C is for the build. If it ended a decoder, a good clip would look bad.
                process_group=0,
            )
        self._channel = _Channel(ours)
        self._channel.wait_at_most(SILENCE)
        try:
            (fault,) = self._channel.receive()
        except _Lost:
            fault = "it ended at once"
        if fault:
            self.end()
            raise WorkerError(f'The video decoder does not start: {fault}. Run "pip install av".')

    def results(self, file: BinaryIO, function: str, arguments: tuple) -> Iterator[Any]:
        channel = self._channel
        channel.send(function, file.seek(0, io.SEEK_END), PATIENCE, arguments)
        while True:
            kind, value = channel.receive()
            if kind == "read":
                file.seek(value[0])
                channel.send(file.read(value[1]))
            elif kind == "result":
                yield value
            elif kind == "done":
                if value:
                    yield value
                return

    def end(self) -> None:
        self.process.kill()
        self.process.communicate()
        self._channel.end.close()

    def verdict(self, lost: _Lost) -> Exception:
        """Once it has ended."""
        code = self.process.returncode
        if code == -signal.SIGPROF or isinstance(lost.__cause__, BlockingIOError):
            return RowRejected("undecodable_video", "the decoder hangs on it")
        if code == -signal.SIGKILL:
            return MemoryError("The video decoder was killed twice.")
        how = signal.strsignal(-code) if code < 0 else f"status {code}"
        if code < 0 and -code not in (*_CRASHES, signal.SIGTRAP):
            return WorkerError(f"The video decoder was ended twice ({how}). Try again.")
        return RowRejected("undecodable_video", f"the decoder crashes on it ({how})")


_idle: list[_Decoder] = []
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def end_idle() -> None:
    while _idle:
        _idle.pop().end()


def decoded(file: BinaryIO, function: str, *arguments: Any) -> Generator[Any]:
    """What that function of `decoding` yields. Raises `RowRejected`.

    A clip has a second try in a new process, since the machine may have been at fault.
    """
    given = 0
    for is_last_try in (False, True):
        decoder, fault = None, None
        with suppress(IndexError):
            decoder = None if is_last_try else _idle.pop()
        decoder = decoder or _Decoder()
        try:
            for number, result in enumerate(decoder.results(file, function, arguments)):
                if isinstance(result, Exception):
                    fault = result
                elif number == given:
                    given += 1
                    yield result
        except _Lost as lost:
            decoder.end()
            if is_last_try:
                raise decoder.verdict(lost) from None
            continue
        except BaseException:
            decoder.end()
            raise
        _idle.append(decoder)
        if fault:
            raise fault
        return


def serve() -> None:
    """The decoder's own life. It ends with the process that started it, even in mid-hang."""
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    channel = _Channel(socket.socket(fileno=int(sys.argv[1])))
    with suppress(_Lost):
        try:
            from mm_assets.sources.clips import decoding
        except ImportError as error:
            return channel.send(str(error))
        channel.send(None)
        while True:
            _answer(channel, decoding, *channel.receive())


def _answer(
    channel: _Channel, module: Any, function: str, size: int, patience: float, arguments: tuple
) -> None:
    due = 0.0
    fault: Exception | None = None

    def alive() -> None:
        nonlocal due
        if time.monotonic() > due:
            signal.setitimer(signal.ITIMER_PROF, patience)  # Which ends the process.
            channel.send("alive", None)
            due = time.monotonic() + patience / 10

    def fetch(start: int, end: int) -> bytes:
        channel.send("read", (start, end - start))
        return channel.receive()[0]

    file = io.BufferedReader(ClipFile(Stretch(fetch, 0, size)), _READ_SIZE)
    alive()
    try:
        for result in getattr(module, function)(file, alive, *arguments):
            channel.send("result", result)
    except RowRejected as rejected:
        fault = RowRejected(rejected.reason, rejected.detail)
    except module.av.FFmpegError as error:
        fault = RowRejected("undecodable_video", f"it is damaged ({error.strerror})")
    except (OSError, ImportError) as error:
        fault = WorkerError(f"The video decoder fails ({error!r:.200}). Try again.")
    except Exception as error:  # As much a crash as one in C, and no reason to end a build.
        fault = RowRejected("undecodable_video", f"the decoder crashes on it ({error!r:.200})")
    channel.send("done", fault and (_shortage() or fault))


def _shortage() -> MemoryError | None:
    """FFmpeg may call a lack of memory damage, and damage a lack of memory. So this asks."""
    try:
        mmap.mmap(-1, _AMPLE_BYTES, mmap.MAP_PRIVATE).close()
    except OSError:
        return MemoryError("The video decoder has too little memory.")
    return None
