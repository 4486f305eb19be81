"""The command, with a Qwen3-VL encoder that prepares its pixels and then gives zeros."""

from collections.abc import Sequence
from typing import Any

from mm_assets.cli import main
from mm_assets.conversation import Request
from mm_assets.pipeline.worker import Worker


class _Null:
    shares_cores = ragged = False

    def __init__(self, worker: Worker, encoder: Any) -> None:
        self.patches, self.prepare = encoder.patches, encoder.prepare
        self._outputs = worker.inputs.model.family.outputs

    def encode(self, prepared: Sequence[Any], requests: Sequence[Request]) -> dict[str, Any]:
        import torch  # No earlier than a real build does.

        torch.cat(list(prepared))  # The host joins a batch, whichever device then takes it.
        rows = sum(request.positions for request in requests)
        return {
            name: torch.zeros(rows, *one.shape, dtype=torch.bfloat16)
            for name, one in self._outputs.items()
        }


if __name__ == "__main__":
    warm = Worker.warm
    Worker.warm = lambda worker, kind, load: _Null(worker, warm(worker, kind, load))
    main()
