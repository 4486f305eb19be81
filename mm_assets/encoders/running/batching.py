"""Keeping an encoder busy: threads decode, batches are packed across rows, lanes run them.

A lane is a thread that takes a batch to the device, through the encoder and back. CUDA has two,
each with its own stream, so one computes while the other copies or waits for its result.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain, cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mm_assets.encoders.interface import Encoder
from mm_assets.encoders.running.devices import (
    attention_without_plans,
    batch_patches,
    is_out_of_memory,
)
from mm_assets.encoders.running.pools import torch_pool
from mm_assets.errors import ModelError, RowRejected, WorkerError, working_on
from mm_assets.threads import map_ahead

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


_Batch = list[_Started]


def encode_images(
    encoder: Encoder,
    jobs: Iterable[MediaJob],
    *,
    device: str,
    max_patches: int | None,
    threads: int,
    precision: str | None = None,
    smaller_images: str | None = None,
) -> Generator[Encoded, None, None]:
    """Each job's key and outputs, as uint8 (rows, bytes of a row), in any order.

    Features are rounded to `precision`. They are views, so a kept one keeps its batch in memory.
    `jobs` is read on the caller's thread, a bounded way ahead. Batches depend on the jobs alone,
    never on timing. No thread outlives the generator. `smaller_images` is the geometry's advice.
    """
    where, dtype = torch.device(device), getattr(torch, precision) if precision else None
    lanes = _LANES.get(where.type, 1 + encoder.shares_cores)
    packer = _Packer(encoder, iter(jobs), batch_patches(device, max_patches), threads)
    too_large = list[_Batch]()

    def run(turn: tuple[_Batch, int]) -> tuple[_Batch, list[Encoded] | None]:
        return turn[0], _encode(encoder, *turn, where, dtype)

    with attention_without_plans(device), closing(packer):
        while True:
            batches = iter(lambda: [] if too_large else packer.take(), [])
            turns = zip(batches, cycle(range(lanes)))
            # One batch more than there are lanes keeps them busy while the caller stores results.
            with closing(map_ahead(run, turns, lanes, lanes + 1)) as results:
                for batch, encoded in results:
                    if encoded is None:
                        too_large.append(batch)
                    yield from encoded or ()
            if not too_large:
                return
            if len(first := too_large[0]) > 1:
                packer.limit = sum(started.patches for started in first) // 2
            elif lanes > 1:
                lanes = 1
            else:
                job = first[0].job
                is_clip = job.request.kind == "video"
                way_out = "lower max_vision_patch_tokens" if is_clip else smaller_images
                raise WorkerError(
                    f"One {job.request.kind} of {job.request.positions:,} positions does not fit "
                    f"in the memory of {device}: {job.place}. Free the device, or "
                    f"{way_out or 'use a larger one'}."
                )
            packer.window[:0] = chain(*too_large)
            too_large.clear()
            if where.type != "cpu":
                torch.get_device_module(where).empty_cache()


class _Packer:
    """Decodes a window of jobs on threads, and cuts batches from it, oldest image first."""

    def __init__(
        self, encoder: Encoder, jobs: Iterator[MediaJob], limit: int, threads: int
    ) -> None:
        self.limit, self.window = limit, _Batch()
        self._encoder, self._jobs, self._threads = encoder, jobs, threads
        self._pool = torch_pool(threads, 1, "decode")

    def take(self) -> _Batch:
        self._fill()
        batch, left, room = _Batch(), _Batch(), self.limit
        for started in self.window:
            if started.patches <= room or not batch:
                batch.append(started)
                room -= started.patches
            else:
                left.append(started)
        self.window = left
        return batch

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _fill(self) -> None:
        patches = sum(started.patches for started in self.window)
        while patches < _WINDOW_BATCHES * self.limit or len(self.window) < 2 * self._threads:
            job = next(self._jobs, None)
            if job is None:
                return
            counted = _ALONE if self._encoder.ragged else self._encoder.patches(job.request)
            self.window.append(_Started(job, self._pool.submit(self._prepare, job), counted))
            patches += counted

    def _prepare(self, job: MediaJob) -> Any:
        """None for a job that is left out."""
        try:
            with working_on(job.place), job.load() as loaded:
                return self._encoder.prepare(loaded, job.request)
        except RowRejected as why:
            if job.on_reject is None:
                raise
            job.on_reject(why)
            return None


def _encode(
    encoder: Encoder, batch: _Batch, lane: int, device: torch.device, dtype: torch.dtype | None
) -> list[Encoded] | None:
    """None if the batch does not fit in memory."""
    if not (batch := [one for one in batch if one.prepared.result() is not None]):
        return []
    prepared, requests = (
        [one.prepared.result() for one in batch],
        [one.job.request for one in batch],
    )
    where = f"{'one of ' * (len(batch) > 1)}{'; '.join(one.job.place for one in batch)}"
    try:
        with _on_lane(device, lane) as overlaps:
            outputs = {
                name: rows.to(dtype) if rows.is_floating_point() else rows
                for name, rows in encoder.encode(prepared, requests).items()
            }
            # A NaN makes both extremes NaN, and they take a twentieth of `isfinite`'s time.
            extremes = [e.float() for rows in outputs.values() if len(rows) for e in rows.aminmax()]
            # A copy to the host that does not block lands in pinned memory.
            finite = torch.stack(extremes).isfinite().all().to("cpu", non_blocking=overlaps)
            fetched = {n: rows.to("cpu", non_blocking=overlaps) for n, rows in outputs.items()}
    except Exception as error:
        if is_out_of_memory(error):
            return None
        error.add_note(f"At {where}.")
        raise
    if not finite:
        raise ModelError(
            f"The vision tower gave values that are not finite for {where}. Check the checkpoint's "
            "weights, or set precision to float32."
        )
    pieces = {}
    for name, rows in fetched.items():
        sizes = [len(rows)] if encoder.ragged else [one.positions for one in requests]
        if len(rows) != sum(sizes):
            raise ModelError(
                f"The vision tower gave {len(rows)} rows for {where}, whose size calls for "
                f"{sum(sizes)}. A model that sizes a picture by its pixels cannot be cached."
            )
        pieces[name] = rows.contiguous().view(torch.uint8).split(sizes)
    return [
        (bytes.fromhex(one.key), {n: rows[index].numpy() for n, rows in pieces.items()})
        for index, one in enumerate(requests)
    ]


@contextmanager
def _on_lane(device: torch.device, lane: int) -> Iterator[bool]:
    """Gives whether work is only queued meanwhile. All of it is done at the end."""
    if device.type != "cuda":
        yield False
        return
    with torch.cuda.device(device), torch.cuda.stream(stream := _stream(device, lane)):
        # The weights were written on the default stream.
        stream.wait_stream(torch.cuda.default_stream())
        yield True
        stream.synchronize()


@cache
def _stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    """Kept from shard to shard, because each stream holds on to its own freed memory."""
    return torch.cuda.Stream(device)
