"""Reads large new shards through in several processes, to find where they are cut."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, suppress

from mm_assets.errors import MMAssetsError
from mm_assets.pipeline.executors.pool import LocalPool
from mm_assets.pipeline.executors.process import IdleProcesses
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.worker import Worker
from mm_assets.sources.containers.base import Piece
from mm_assets.sources.outline import Survey

_FEWEST_ROWS, _SMALLEST_SHARD = 100_000, 2**20
"""Fewer rows are read sooner than a process starts."""


def scan(inputs: Inputs, run_id: str, idle: IdleProcesses) -> None:
    """Leaves those shards' outlines in the memo.

    A shard with which anything goes wrong is left to be read in one pass, which tells what.
    """
    pieces: dict[str, list[Piece]] = {}
    for shard in inputs.shards:
        with suppress(MMAssetsError):
            if shard.size >= _SMALLEST_SHARD:
                pieces[shard.path] = list(inputs.source.file(shard.path).pieces())
    rows = sum(count or 0 for some in pieces.values() for _, count in some)
    if rows < _FEWEST_ROWS:
        return
    with closing(LocalPool(inputs, run_id, Progress(), rows, idle)) as pool:
        started = {
            path: deque(
                pool.submit(_survey, path, inputs.source.file_digest(path), p) for p in some
            )
            for path, some in pieces.items()
            if some
        }
        inputs.progress.start("reading", sum(map(len, started.values())), "pieces")
        for path, futures in started.items():
            with suppress(MMAssetsError):
                inputs.source.file(path).remember_outline(_results(futures, inputs.progress))


def _survey(worker: Worker, path: str, sha256: str, piece: Piece) -> list[Survey]:
    return worker.inputs.source.file(path).survey(sha256, piece)


def _results(futures: deque[Future], progress: Progress) -> Iterator[Survey]:
    while futures:
        progress.wait_for(futures[0])
        yield from futures.popleft().result()
        progress.advance(1)
        progress.tick()
