"""A whole model's next-token distributions on the student's rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from mm_assets.conversation import IGNORED
from mm_assets.encoders.family import Family
from mm_assets.encoders.interface import CODES, RECIPE
from mm_assets.encoders.running.devices import attention_without_plans, working_precision
from mm_assets.errors import ModelError
from mm_assets.sources.kinds import MediaJob

if TYPE_CHECKING:
    import numpy as np
    import torch

_POSITIONS_AT_ONCE = 64
_LOWEST_FLOAT16 = -65504.0


class Scorer:
    """Row j of a result is about the j-th position whose label is not -100."""

    def __init__(self, role: str, family: Family, vocab_size: int, device: str) -> None:
        self._role, self._device = role, device
        self._vocab_size = vocab_size
        self._encoder = family.load_encoder(device)
        self._recipe = family.recipe()
        self._model = _load_language_model(role, family, device)
        for parameter in self._model.parameters():
            # A copy even on the CPU, where transformers leaves weights mapped from their file.
            parameter.data = parameter.data.to(device, copy=True)
        self._model.to(device)
        family.checkpoint.files.require_unchanged()

    def top_k(
        self, input_ids: np.ndarray, labels: np.ndarray, media: Sequence[MediaJob], k: int
    ) -> dict[str, np.ndarray]:
        import torch

        with torch.inference_mode(), attention_without_plans(self._device):
            scored = self._logprobs(input_ids, labels, media, self._encode(media))
            chunks = [self._summarise(logprobs, k) for logprobs, _ in scored]
        ids, logprobs, other = (
            torch.cat(parts).cpu().numpy() for parts in zip(*chunks, strict=True)
        )
        return {"teacher_ids": ids, "teacher_logprobs": logprobs, "teacher_other_logprob": other}

    def label_logprobs(
        self, replies: Sequence[tuple[np.ndarray, np.ndarray]], media: Sequence[MediaJob]
    ) -> np.ndarray:
        """Of each reply in turn. One is its ids and its labels, with the prompt."""
        import torch

        with torch.inference_mode(), attention_without_plans(self._device):
            features = self._encode(media)
            chunks = [
                logprobs.gather(1, wanted[:, None])[:, 0]
                for reply in replies
                for logprobs, wanted in self._logprobs(*reply, media, features)
            ]
        return torch.cat(chunks).cpu().numpy()

    def _encode(self, media: Sequence[MediaJob]) -> dict[str, torch.Tensor]:
        import torch

        encoded = []
        for job in media:
            with job.load() as loaded:
                prepared = self._encoder.prepare(loaded, job.request)
            encoded.append(self._encoder.encode([prepared], [job.request]))
        names = encoded[0] if encoded else ()
        return {name: torch.cat([one[name] for one in encoded]) for name in names}

    def _logprobs(
        self,
        input_ids: np.ndarray,
        labels: np.ndarray,
        media: Sequence[MediaJob],
        features: dict[str, torch.Tensor],
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """With the labels that they predict, a few at a time."""
        import numpy as np
        import torch

        from mm_assets.encoders.forward.arguments import forward_arguments
        from mm_assets.encoders.forward.arrival import require_arrival

        (targets,) = np.nonzero(np.asarray(labels) != IGNORED)
        if len(targets) and targets[0] == 0:
            raise ValueError("the first position is supervised, and nothing predicts it")
        batch = {
            "input_ids": torch.tensor(input_ids, dtype=torch.int64)[None],
            "image_grid_thw": torch.tensor([job.request.grid for job in media]),
            RECIPE: self._recipe,
        }
        codes = features.get(CODES, torch.empty(0))
        inputs = forward_arguments(self._model, batch, codes, features)
        require_arrival(self._model, inputs)
        hidden, head = self._hidden_states(inputs)
        for places in torch.from_numpy(targets).to(hidden.device).split(_POSITIONS_AT_ONCE):
            logprobs = head(hidden[places - 1]).float().log_softmax(dim=-1)
            if logprobs.isnan().any():
                raise ModelError(
                    f"The {self._role} gave logits that are not finite. Check its weights, or set "
                    "precision to float32."
                )
            yield logprobs, inputs["input_ids"][0, places]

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

    def _summarise(self, logprobs: torch.Tensor, k: int) -> tuple[torch.Tensor, ...]:
        import torch

        # Spare rows of the teacher's head may not exist in the student's: they count as "other".
        top, ids = logprobs[:, : self._vocab_size].topk(k)
        # Summed from the rest, since 1 minus the top's mass cancels to nothing for a sure teacher.
        other = logprobs.scatter_(1, ids, -torch.inf).logsumexp(dim=-1)
        return ids.int(), top.clamp(min=_LOWEST_FLOAT16).half(), other.clamp(_LOWEST_FLOAT16).half()


def _load_language_model(role: str, family: Family, device: str) -> Any:
    import torch
    from transformers import AutoModelForImageTextToText

    from mm_assets.encoders.transformers import loading, parts

    checkpoint = family.checkpoint
    checkpoint.tensors(checkpoint.weight_files())
    with loading.attempting(checkpoint, f"loading it as a {role}"):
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
    loading.require_loaded(f"The {role} {checkpoint}", report)
    # The family's encoder stands in for the tower, so one copy is enough.
    for weight in parts.tower_weights(model, "projector").values():
        weight.data = weight.new_empty(0)
    return model.eval()
