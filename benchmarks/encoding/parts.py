"""The tower alone and pixel preparation alone, in turns with the baseline so drift hits both."""

import json
import math
import operator
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.encoding import plain
from benchmarks.encoding.rows import Row
from mm_assets.conversation import Request
from mm_assets.encoders.cpu import onednn
from mm_assets.encoders.interface import CODES
from mm_assets.encoders.model import Model
from mm_assets.encoders.pixels import bicubic
from mm_assets.encoders.running.pools import torch_pool
from mm_assets.io.digests import Memo
from mm_assets.settings import Settings
from mm_assets.sources.pictures.decoding import decode_image

_PIXEL_ROUNDS = 3
_IMAGES_A_CALL = 3


@dataclass(frozen=True)
class Picture:
    data: bytes
    request: Request

    @property
    def patches(self) -> int:
        return math.prod(self.request.grid)


@dataclass(frozen=True)
class TowerFigures:
    flops: float
    plain_seconds: float
    our_seconds: float
    peaks: list[float]
    """FLOP/s of a large matrix product, sampled before and after each call of a tower."""
    plain_agreement: float
    our_agreement: float

    @property
    def peak(self) -> float:
        return statistics.median(self.peaks)


@dataclass(frozen=True)
class PixelFigures:
    """Images a second."""

    plain: float
    ours: float
    by_threads: dict[int, float]


class Parts:
    def __init__(self, model: Path) -> None:
        self._model = model
        self._vision = json.loads((model / "config.json").read_text())["vision_config"]
        self._family = Model(Settings(model=str(model)), Memo(None)).family
        self._encoder = self._family.load_encoder("cpu")
        self._plain_pixels = plain.Pixels(model)

    def pictures(self, row: Row) -> list[Picture]:
        family, conversation = self._family, row.valid.conversation
        sizings = family.sizings(conversation, family.geometry.caps[0])
        uses = zip(conversation.media, sizings, row.files, strict=True)
        return [Picture(data, sizing.request(media, "visual")) for media, sizing, data in uses]

    def flops(self, picture: Picture) -> float:
        """Of the matrix products, with the patch embedding at its folded size."""
        vision, patches = self._vision, picture.patches
        width, levels = vision["hidden_size"], 1 + len(vision["deepstack_visual_indexes"])
        block = width * (4 * width + 2 * vision["intermediate_size"] + 2 * patches)
        head = vision["bsq_hidden_dim"] * (width + vision["bsq_dim"])
        embedding = 3 * vision["patch_size"] ** 2 * width
        return 2.0 * patches * (vision["depth"] * block + levels * head + embedding)

    def time_towers(self, pictures: Sequence[Picture]) -> TowerFigures:
        calls = [
            pictures[at : at + _IMAGES_A_CALL] for at in range(0, len(pictures), _IMAGES_A_CALL)
        ]
        stock = plain.Tower(self._model, torch.bfloat16)
        smallest = [min(pictures, key=lambda picture: picture.patches)]
        for warm_up in self._tower_calls(stock, smallest):
            warm_up()
        seconds, codes, peaks = [0.0, 0.0], ([], []), [_matrix_peak()]
        for call in calls:
            for side, run in enumerate(self._tower_calls(stock, call)):
                taken, result = _timed(run)
                seconds[side] += taken
                codes[side].append(result)
                peaks.append(_matrix_peak())
        exact = plain.Tower(self._model, torch.float32)
        truth = np.concatenate([self._tower_calls(exact, call)[0]() for call in calls])
        agreements = [agreement(np.concatenate(side), truth) for side in codes]
        return TowerFigures(sum(map(self.flops, pictures)), *seconds, peaks, *agreements)

    def time_pixels(self, rows: Sequence[Row], cores: int) -> PixelFigures:
        """From a file's bytes to the tower's input. Each figure is the best of a few rounds."""
        by_row = [self.pictures(row) for row in rows]
        pictures = [picture for row in by_row for picture in row]

        def one_round() -> list[tuple[float, float]]:
            bicubic._taps.cache_clear()
            return [
                (
                    _timed(partial(self._plain_pixels, [picture.data for picture in row]))[0],
                    _timed(partial(list, map(self._prepare, row)))[0],
                )
                for row in by_row
            ]

        with torch_pool(1, 1, "pixels") as pool:
            rounds = [pool.submit(one_round).result() for _ in range(_PIXEL_ROUNDS)]
        plain_rate, our_rate = len(pictures) / np.min(rounds, axis=0).sum(axis=0)

        by_threads = {}
        for threads in sorted({1, cores, *(2**power for power in range(cores.bit_length()))}):
            with torch_pool(threads, 1, "pixels") as pool:
                best = min(
                    _timed(lambda: sum(map(len, pool.map(self._prepare, pictures))))[0]
                    for _ in range(_PIXEL_ROUNDS)
                )
            by_threads[threads] = len(pictures) / best
        return PixelFigures(plain_rate, our_rate, by_threads)

    def _prepare(self, picture: Picture) -> torch.Tensor:
        return self._encoder.prepare(decode_image(picture.data, "visual"), picture.request)

    def _tower_calls(
        self, stock: plain.Tower, pictures: Sequence[Picture]
    ) -> list[Callable[[], np.ndarray]]:
        """The stock tower and ours, each with its pixels ready."""
        ours = [self._prepare(picture) for picture in pictures]
        requests = [picture.request for picture in pictures]
        return [
            partial(stock, *self._plain_pixels([picture.data for picture in pictures])),
            lambda: self._encoder.encode(ours, requests)[CODES].numpy(),
        ]


def agreement(codes: np.ndarray, other: np.ndarray) -> float:
    return 1 - float(np.unpackbits(codes ^ other).mean())


def _matrix_peak() -> float:
    """The fastest way to large bfloat16 products: packed or not, on all cores or one to a core."""
    size, repeats, cores = 2048, 5, torch.get_num_threads()
    matrix = torch.randn(size, size).to(torch.bfloat16)
    products = [partial(torch.nn.functional.linear, matrix, matrix.clone())]
    if onednn.usable(torch.bfloat16):
        products.append(partial(onednn.linear, matrix, onednn.pack(matrix), None))
    with torch_pool(cores, 1, "peak") as pool:

        def seconds(run: Callable, product: Callable) -> float:
            return _timed(lambda: list(run(operator.call, [product] * cores)))[0]

        fastest = min(
            statistics.median(seconds(run, product) for _ in range(repeats))
            for product in products
            for run in (map, pool.map)
        )
    return cores * 2 * size**3 / fastest


def _timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result
