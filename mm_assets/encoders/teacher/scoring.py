"""A teacher's next-token distributions on the student's rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mm_assets.conversation import IGNORED
from mm_assets.encoders.family import Family
from mm_assets.encoders.forward.arguments import forward_arguments
from mm_assets.encoders.interface import CODES, RECIPE, Grid, Step
from mm_assets.encoders.running.devices import working_precision
from mm_assets.errors import ModelError

if TYPE_CHECKING:
    import numpy as np
    import torch
    from PIL import Image

_POSITIONS_AT_ONCE = 64
_LOWEST_FLOAT16 = -65504.0


class Teacher:
    def __init__(self, family: Family, k: int, vocab_size: int, device: str) -> None:
        self._k = k
        self._vocab_size = vocab_size
        self._encoder = family.load_encoder(device)
        self._recipe = {RECIPE: recipe} if (recipe := family.recipe()) else {}
        self._model = _load_language_model(family, device)
        for parameter in self._model.parameters():
            # A copy even on the CPU, where transformers leaves weights mapped from their file.
            parameter.data = parameter.data.to(device, copy=True)
        self._model.to(device)
        family.checkpoint.files.require_unchanged()

    def top_k(
        self,
        input_ids: np.ndarray,
        labels: np.ndarray,
        images: Sequence[Image.Image],
        steps: Sequence[Sequence[Step]],
        grids: Sequence[Grid],
    ) -> dict[str, np.ndarray]:
        """Row j is the distribution that predicts the j-th position whose label is not -100."""
        import numpy as np
        import torch

        (targets,) = np.nonzero(np.asarray(labels) != IGNORED)
        if len(targets) and targets[0] == 0:
            raise ValueError("the first position is supervised, and nothing predicts it")
        with torch.inference_mode():
            inputs = self._inputs(np.array(input_ids, dtype=np.int64), images, steps, grids)
            hidden, head = self._hidden_states(inputs)
            before = hidden[torch.from_numpy(targets - 1).to(hidden.device)]
            chunks = [self._summarise(head(some)) for some in before.split(_POSITIONS_AT_ONCE)]
        ids, logprobs, other = (
            torch.cat(parts).cpu().numpy() for parts in zip(*chunks, strict=True)
        )
        if np.isnan(logprobs).any():
            raise ModelError(
                "The teacher gave logits that are not finite. Check its weights, or set precision "
                "to float32."
            )
        return {"teacher_ids": ids, "teacher_logprobs": logprobs, "teacher_other_logprob": other}

    def _inputs(
        self,
        input_ids: np.ndarray,
        images: Sequence[Image.Image],
        steps: Sequence[Sequence[Step]],
        grids: Sequence[Grid],
    ) -> dict[str, Any]:
        import torch

        from mm_assets.encoders.forward.arrival import require_arrival

        encoded = [
            self._encoder.encode(self._encoder.prepare(image, recipe), [grid])
            for image, recipe, grid in zip(images, steps, grids, strict=True)
        ]
        names = encoded[0] if encoded else ()
        features = {name: torch.cat([one[name] for one in encoded]) for name in names}
        batch = {
            "input_ids": torch.from_numpy(input_ids)[None],
            "image_grid_thw": torch.tensor([list(grid) for grid in grids]),
            **self._recipe,
        }
        inputs = forward_arguments(
            self._model, batch, features.pop(CODES, torch.empty(0)), features
        )
        require_arrival(self._model, inputs)
        return inputs

    def _hidden_states(self, inputs: dict[str, Any]) -> tuple[torch.Tensor, Callable]:
        """What enters the head, which is kept from making the whole sequence's logits."""
        import torch

        from mm_assets.encoders.transformers.projector import on_input

        model, head, seen = self._model, self._model.get_output_embeddings(), []

        def keep(hidden: torch.Tensor) -> torch.Tensor:
            seen.append(hidden[0])
            return hidden[:, -1:]

        def through_forward(hidden: torch.Tensor) -> torch.Tensor:
            with on_input(head, lambda _: hidden[None]):
                return model(input_ids=inputs["input_ids"][:, -1:], use_cache=False).logits[0]

        with on_input(head, keep):
            last = model(**inputs, use_cache=False).logits[0].float()
        # Some models cap or scale their logits after the head.
        is_plain = torch.equal(last, head(seen[0][None, -1:])[0].float())
        return seen[0], head if is_plain else through_forward

    def _summarise(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        import torch

        logprobs = logits.float().log_softmax(dim=-1)
        # Spare rows of the teacher's head may not exist in the student's: they count as "other".
        top, ids = logprobs[:, : self._vocab_size].topk(self._k)
        # Summed from the rest, since 1 minus the top's mass cancels to nothing for a sure teacher.
        other = logprobs.scatter_(1, ids, -torch.inf).logsumexp(dim=-1)
        return ids.int(), top.clamp(min=_LOWEST_FLOAT16).half(), other.clamp(_LOWEST_FLOAT16).half()


def _load_language_model(family: Family, device: str) -> Any:
    import torch
    from transformers import AutoModelForImageTextToText

    from mm_assets.encoders.transformers import loading, parts

    checkpoint = family.checkpoint
    checkpoint.tensors(checkpoint.weight_files())
    with loading.attempting(checkpoint, "loading it as a teacher"):
        model, report = AutoModelForImageTextToText.from_pretrained(
            checkpoint.files.path("config.json").parent,
            config=loading.load_config(checkpoint),
            dtype=getattr(torch, working_precision(device, family.settings.precision)),
            trust_remote_code=False,
            use_kernels=False,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # transformers fills what it cannot load with random numbers, and only warns.
    unloaded = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    if unloaded:
        raise ModelError(
            f"The teacher {checkpoint} has missing or misshapen weights: "
            f"{', '.join(unloaded[:3])}. Use a complete checkpoint."
        )
    # The family's encoder stands in for the tower, so one copy is enough.
    for weight in parts.tower_weights(model, "projector").values():
        weight.data = weight.new_empty(0)
    return model.eval()
