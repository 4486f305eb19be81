"""The command, with a Qwen3-VL encoder that prepares its pixels and then gives zeros."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from mm_assets.cli import main
from mm_assets.pipeline.executors.worker import Worker

_PATCHES_A_POSITION = 4


class _Null:
    least_patches, shares_cores = 1, False

    def __init__(self, worker: Worker, encoder: Any) -> None:
        self.prepare, self._outputs = encoder.prepare, worker.inputs.model.family.outputs

    def encode(self, pixels: torch.Tensor, grids: Sequence[Any]) -> dict[str, torch.Tensor]:
        rows = sum(map(math.prod, grids)) // _PATCHES_A_POSITION
        return {
            name: torch.zeros(rows, *one.shape, dtype=torch.bfloat16)
            for name, one in self._outputs.items()
        }


if __name__ == "__main__":
    warm = Worker.warm
    Worker.warm = lambda worker, kind, load: _Null(worker, warm(worker, kind, load))
    main()
