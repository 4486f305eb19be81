"""Keeping an encoder busy: threads decode, batches are packed across rows, lanes run them.

A lane is a thread that takes a batch to the device, through the encoder and back. CUDA has two,
each with its own stream, so one computes while the other copies or waits for its result.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from mm_assets.conversation import Request
from mm_assets.encoders.interface import Encoder
from mm_assets.encoders.running.devices import attention_without_plans, is_out_of_memory
from mm_assets.encoders.running.pools import torch_pool
from mm_assets.errors import ModelError, WorkerError, working_on

if TYPE_CHECKING:
    from mm_assets.sources.kinds import MediaJob

Encoded = tuple[bytes, dict[str, np.ndarray]]

_LANES = {"cuda": 2}
_ALONE = 2**62
"""More patches than any batch has room for."""
_WINDOW_BATCHES = 4
"""How many batches' worth of images are decoded ahead, and searched for one that fills a gap."""


@dataclass(frozen=True)
class _Started:
    job: MediaJob
    prepared: Future[Any]
    patches: int
    """That it counts for."""


def encode_images(
    encoder: Encoder,
    jobs: Iterable[MediaJob],
    *,
    device: str,
    max_patches: int,
    threads: int,
    precision: str | None = None,
) -> Generator[Encoded, None, None]:
    """Each job's key and outputs, as uint8 (rows, bytes of a row), in any order.

    Features are rounded to `precision`.
    `jobs` is read on the caller's thread, a bounded way ahead. Batches depend on the jobs alone,
    never on timing. No thread outlives the generator.
    """
    lanes = _LANES.get(torch.device(device).type, 1 + encoder.shares_cores)
    running: deque[tuple[list[_Started], Future[list[Encoded] | None]]] = deque()
    dtype = getattr(torch, precision) if precision else None
    with (
        attention_without_plans(device),
        closing(_Packer(encoder, iter(jobs), max_patches, threads)) as packer,
        closing(_Lanes(encoder, torch.device(device), lanes, dtype)) as pool,
    ):
        while True:
            # One batch more than there are lanes keeps them busy while the caller stores results.
            while len(running) <= pool.count and (batch := packer.take()):
                running.append((batch, pool.submit(batch)))
            if not running:
                return
            batch, outcome = running.popleft()
            if (encoded := outcome.result()) is not None:
                yield from encoded
                continue
            while running:
                later, outcome = running.pop()
                if outcome.cancel() or (encoded := outcome.result()) is None:
                    packer.put_back(later)
                else:
                    yield from encoded
            _back_off(batch, packer, pool)


def _back_off(batch: list[_Started], packer: _Packer, pool: _Lanes) -> None:
    if len(batch) > 1:
        packer.limit = sum(started.patches for started in batch) // 2
    elif pool.count > 1:
        pool.narrow()
    else:
        job = batch[0].job
        raise WorkerError(
            f"One {job.request.kind} of {job.request.positions:,} positions does not fit in the "
            f"memory of {pool.device}: {job.place}. Free the device, or make images smaller "
            "with whichever of max_long_edge, max_pixels and image_splitting the model takes."
        )
    packer.put_back(batch)
    if pool.device.type != "cpu":
        torch.get_device_module(pool.device).empty_cache()


class _Packer:
    """Decodes a window of jobs on threads, and cuts batches from it, oldest image first."""

    def __init__(
        self, encoder: Encoder, jobs: Iterator[MediaJob], limit: int, threads: int
    ) -> None:
        self.limit = limit
        self._encoder, self._jobs, self._threads = encoder, jobs, threads
        self._pool = torch_pool(threads, 1, "decode")
        self._window: list[_Started] = []

    def take(self) -> list[_Started]:
        self._fill()
        batch: list[_Started] = []
        left: list[_Started] = []
        room = self.limit
        for started in self._window:
            if started.patches <= room or not batch:
                batch.append(started)
                room -= started.patches
            else:
                left.append(started)
        self._window = left
        return batch

    def put_back(self, batch: list[_Started]) -> None:
        self._window[:0] = batch

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _fill(self) -> None:
        patches = sum(started.patches for started in self._window)
        while patches < _WINDOW_BATCHES * self.limit or len(self._window) < 2 * self._threads:
            job = next(self._jobs, None)
            if job is None:
                return
            counted = _ALONE if self._encoder.ragged else self._encoder.patches(job.request)
            self._window.append(_Started(job, self._pool.submit(self._prepare, job), counted))
            patches += counted

    def _prepare(self, job: MediaJob) -> Any:
        with working_on(job.place), job.load() as loaded:
            return self._encoder.prepare(loaded, job.request)


class _Lanes:
    def __init__(
        self, encoder: Encoder, device: torch.device, count: int, dtype: torch.dtype | None
    ) -> None:
        self.device, self.count = device, count
        self._encoder, self._dtype = encoder, dtype
        self._pool = ThreadPoolExecutor(count, "encode")
        self._turns = cycle(range(count))

    def submit(self, batch: list[_Started]) -> Future[list[Encoded] | None]:
        """The future gives None if the batch did not fit in memory."""
        return self._pool.submit(self._run, batch, next(self._turns))

    def narrow(self) -> None:
        self.close()
        self.count, self._pool, self._turns = 1, ThreadPoolExecutor(1, "encode"), cycle([0])

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _run(self, batch: list[_Started], lane: int) -> list[Encoded] | None:
        parts = [started.prepared.result() for started in batch]
        jobs = [started.job for started in batch]
        requests = [job.request for job in jobs]
        try:
            if self.device.type == "cuda":
                outputs, finite = self._encode_on_stream(
                    parts, requests, _stream(self.device, lane)
                )
            else:
                outputs, finite = self._encode(parts, requests)
                outputs = {name: output.cpu() for name, output in outputs.items()}
        except Exception as error:
            if is_out_of_memory(error):
                return None
            error.add_note(f"At one of: {'; '.join(job.place for job in jobs)}.")
            raise
        pieces = {}
        for name, output in outputs.items():
            sizes = [len(output)] if self._encoder.ragged else [one.positions for one in requests]
            _require_sound(len(output), sum(sizes), bool(finite), jobs)
            pieces[name] = output.contiguous().view(torch.uint8).split(sizes)
        # Copies, so that a kept image holds neither its batch nor pinned memory.
        return [
            (bytes.fromhex(one.key), {n: rows[index].numpy().copy() for n, rows in pieces.items()})
            for index, one in enumerate(requests)
        ]

    def _encode(
        self, parts: list[Any], requests: list[Request]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """With whether all values are finite. Both are on the device, and may not be ready."""
        outputs = {
            name: output.to(self._dtype) if output.is_floating_point() else output
            for name, output in self._encoder.encode(parts, requests).items()
        }
        # A NaN makes both extremes NaN, and finding them takes a twentieth of `isfinite`'s time.
        extremes = [e.float() for rows in outputs.values() if len(rows) for e in rows.aminmax()]
        return outputs, torch.stack(extremes).isfinite().all()

    def _encode_on_stream(
        self, parts: list[Any], requests: list[Request], stream: torch.cuda.Stream
    ) -> tuple[dict[str, Tensor], Tensor]:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            # The weights were written on the default stream.
            stream.wait_stream(torch.cuda.default_stream())
            outputs, finite = self._encode(parts, requests)
            # A copy to the host that does not block lands in pinned memory.
            fetched = {name: rows.to("cpu", non_blocking=True) for name, rows in outputs.items()}
            finite = finite.to("cpu", non_blocking=True)
            stream.synchronize()
        return fetched, finite


def _require_sound(found: int, rows: int, finite: bool, jobs: Sequence[MediaJob]) -> None:
    where = f"{'one of ' * (len(jobs) > 1)}{'; '.join(job.place for job in jobs)}"
    if found != rows:
        raise ModelError(
            f"The vision tower gave {found} rows for {where}, whose size calls for {rows}. "
            "A model that sizes a picture by its pixels cannot be cached."
        )
    if not finite:
        raise ModelError(
            f"The vision tower gave values that are not finite for {where}. Check the checkpoint's "
            "weights, or set precision to float32."
        )


@cache
def _stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    """Kept from shard to shard, because each stream holds on to its own freed memory."""
    return torch.cuda.Stream(device)
