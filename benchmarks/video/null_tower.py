"""The command, with a tower that is given each clip's finished pixels and answers with zeros."""

from typing import Any

import torch

from mm_assets.cli import main
from mm_assets.pipeline.worker import Worker

_warm = Worker.warm


def _warm_without_tower(worker: Worker, kind: str, load: Any) -> Any:
    """Only now, since the proof needs the real one."""
    from mm_assets.encoders.transformers.clip_encoder import ClipEncoder
    from mm_assets.encoders.transformers.features import placed

    family = worker.inputs.model.family

    def zeros(_: Any, frames: torch.Tensor, clip: Any, resized: bool) -> dict[str, torch.Tensor]:
        processing, options = family.clips(), {"do_resize": False} if resized else {}
        processed = processing.of_frames(frames, clip, **options)
        placed(processed.tensors, torch.device("cpu"), torch.bfloat16)
        rows, outputs = processed.markup.count(processing.pad), family.outputs.items()
        return {name: torch.zeros(rows, *one.shape, dtype=torch.bfloat16) for name, one in outputs}

    ClipEncoder._run = zeros
    return _warm(worker, kind, load)


if __name__ == "__main__":
    Worker.warm = _warm_without_tower
    main()
