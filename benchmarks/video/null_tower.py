"""The command, with a tower that is given each clip's finished pixels and answers with zeros."""

from typing import Any

import torch

from mm_assets.cli import main
from mm_assets.pipeline.worker import Worker

_warm = Worker.warm


def _warm_without_tower(worker: Worker, kind: str, load: Any) -> Any:
    """Only now, since the proof needs the real one."""
    from mm_assets.encoders.transformers import clip_encoder

    family = worker.inputs.model.family

    def zeros(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        rows = int(tensors["input_ids"].flatten().bincount().max())  # The pad is the commonest id.
        outputs = family.outputs.items()
        return {name: torch.zeros(rows, *one.shape, dtype=torch.bfloat16) for name, one in outputs}

    clip_encoder.run_tower, clip_encoder.as_rows = lambda _, tensors: tensors, zeros
    return _warm(worker, kind, load)


if __name__ == "__main__":
    Worker.warm = _warm_without_tower
    main()
