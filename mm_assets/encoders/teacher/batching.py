"""Keeping a scorer busy: a window of samples has its media encoded, and is cut into batches."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from mm_assets.encoders.running.batching import encode_images
from mm_assets.encoders.running.devices import is_out_of_memory
from mm_assets.encoders.teacher.scoring import Reply, Scorer, Scores
from mm_assets.errors import WorkerError, working_on
from mm_assets.sources.kinds import MediaJob

_WINDOW_BATCHES, _WINDOW_SAMPLES = 4, 256
"""Bounds on the files and features that are held at once."""


class Sample(NamedTuple):
    key: bytes
    replies: Sequence[tuple[np.ndarray, np.ndarray]]
    """The ids and labels of each, with the prompt."""
    media: Sequence[MediaJob]
    place: str


def score_samples(
    scorer: Scorer, samples: Iterable[Sample], *, max_patches: int | None, threads: int
) -> Iterator[tuple[bytes, Scores]]:
    """In the order of `samples`, without those whose clips do not decode.

    A teacher scores only a sample's first reply.
    """
    kept = slice(1 if scorer.role == "teacher" else None)
    encode = partial(encode_images, device=scorer.device, max_patches=max_patches, threads=threads)
    for window in _windows(scorer, (one._replace(replies=one.replies[kept]) for one in samples)):
        jobs = {job.request.key: job for sample in window for job in sample.media}
        found = dict(encode(scorer.encoder, jobs.values()))
        whole = [s for s in window if all(bytes.fromhex(j.request.key) in found for j in s.media)]
        replies = [
            Reply(*reply, requests, [found[bytes.fromhex(r.key)] for r in requests], sample.place)
            for sample in whole
            for requests in [[job.request for job in sample.media]]
            for reply in sample.replies
        ]
        scores = iter(_in_batches(scorer, replies))
        for sample in whole:
            own = [next(scores) for _ in sample.replies]
            yield sample.key, {name: np.concatenate([one[name] for one in own]) for name in own[0]}


def _windows(scorer: Scorer, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    window, tokens = [], 0
    for sample in samples:
        window.append(sample)
        tokens += sum(len(ids) for ids, _ in sample.replies)
        if tokens >= _WINDOW_BATCHES * scorer.max_tokens or len(window) == _WINDOW_SAMPLES:
            yield window
            window, tokens = [], 0
    if window:
        yield window


def _in_batches(scorer: Scorer, replies: Sequence[Reply]) -> list[Scores]:
    """Longest first, so that there is little padding, and a lack of memory shows at once."""
    left = sorted(range(len(replies)), key=lambda number: -len(replies[number].ids))
    found: dict[int, Scores] = {}
    while left:
        longest = replies[left[0]]
        numbers = left[: max(1, scorer.max_tokens // len(longest.ids))]
        if scores := _unless_too_large(scorer, [replies[number] for number in numbers]):
            found.update(zip(numbers, scores, strict=True))
            del left[: len(numbers)]
        elif len(numbers) > 1 or scorer.can_shrink:
            scorer.max_tokens = min(scorer.max_tokens, len(numbers) * len(longest.ids)) // 2
            if scorer.device != "cpu":
                torch.get_device_module(torch.device(scorer.device)).empty_cache()
        else:
            raise WorkerError(
                f"Scoring {longest.place} does not fit in the memory of {scorer.device}. Free it, "
                "or leave long samples out with the setting where."
            )
    return [found[number] for number in range(len(replies))]


def _unless_too_large(scorer: Scorer, batch: Sequence[Reply]) -> list[Scores] | None:
    places = dict.fromkeys(reply.place for reply in batch)
    with working_on(f"{'one of ' * (len(places) > 1)}{'; '.join(places)}"):
        try:
            return scorer.score(batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    return None
