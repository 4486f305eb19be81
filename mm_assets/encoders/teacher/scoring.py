"""A whole model's next-token distributions on the student's rows."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from mm_assets.conversation import IGNORED, Request
from mm_assets.encoders.contracts import vocabulary_facts
from mm_assets.encoders.family import Family
from mm_assets.encoders.forward.arguments import forward_arguments
from mm_assets.encoders.forward.arrival import require_arrival
from mm_assets.encoders.interface import CODES, PICTURES, RECIPE
from mm_assets.encoders.running.devices import attention_without_plans, working_precision
from mm_assets.encoders.transformers import loading, parts
from mm_assets.encoders.transformers.projector import on_input
from mm_assets.errors import ModelError
from mm_assets.sources.kinds import MediaJob

Rows = dict[str, torch.Tensor]

_POSITIONS_AT_ONCE = 64
_LOWEST_FLOAT16 = -65504.0


class Scorer:
    """Row j of a result is about the j-th position whose label is not -100."""

    def __init__(self, role: str, family: Family, top_k: int, device: str) -> None:
        self._role, self._k, self._device = role, top_k, device
        self._vocab_size = vocabulary_facts(family)["identity"]["vocab_size"]
        self._encoder = family.load_encoder(device, clips=True)
        self._family, self._recipe = family, family.recipe()
        self._model = _load_language_model(role, family, device)
        for parameter in self._model.parameters():
            # A copy even on the CPU, where transformers leaves weights mapped from their file.
            parameter.data = parameter.data.to(device, copy=True)
        self._model.to(device)
        family.checkpoint.files.require_unchanged()

    def score(
        self, replies: Sequence[tuple[np.ndarray, np.ndarray]], media: Sequence[MediaJob]
    ) -> dict[str, np.ndarray]:
        """A reply is its ids and labels, with the prompt. A teacher scores only the first."""
        teaches = self._role == "teacher"
        with torch.inference_mode(), attention_without_plans(self._device):
            features = self._encode(media)
            chunks = [
                self._top_k(logprobs) if teaches else _of_labels(logprobs, labels)
                for reply in (replies[:1] if teaches else replies)
                for logprobs, labels in self._logprobs(*reply, media, features)
            ]
        return {name: rows.cpu().numpy() for name, rows in _joined(chunks).items()}

    def _encode(self, media: Sequence[MediaJob]) -> Rows:
        encoded = []
        for job in media:
            with job.load() as loaded:
                prepared = self._encoder.prepare(loaded, job.request)
            encoded.append(self._encoder.encode([prepared], [job.request]))
        return _joined(encoded)

    def _logprobs(
        self,
        input_ids: np.ndarray,
        labels: np.ndarray,
        media: Sequence[MediaJob],
        features: Rows,
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """With the labels that they predict, a few at a time."""
        (targets,) = np.nonzero(np.asarray(labels) != IGNORED)
        if len(targets) and targets[0] == 0:
            raise ValueError("the first position is supervised, and nothing predicts it")
        batch = {
            "input_ids": torch.tensor(input_ids, dtype=torch.int64)[None],
            **self._describe([job.request for job in media]),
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

    def _describe(self, requests: Sequence[Request]) -> dict[str, Any]:
        """What a batch says of its media."""
        grids = [one.grid for one in requests if one.kind != "video"]
        described = [
            {"kind": one.kind, "positions": one.positions, "inputs": self._family.inputs_of(one)}
            for one in requests
        ]
        more = {RECIPE: self._recipe, PICTURES: json.dumps(described)}
        return {"image_grid_thw": torch.tensor(grids), **more}

    def _hidden_states(self, inputs: dict[str, Any]) -> tuple[torch.Tensor, Callable]:
        """What enters the head, which is kept from making the whole sequence's logits."""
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

    def _top_k(self, logprobs: torch.Tensor) -> Rows:
        # Spare rows of the teacher's head may not exist in the student's: they count as "other".
        top, ids = logprobs[:, : self._vocab_size].topk(self._k)
        # Summed from the rest, since 1 minus the top's mass cancels to nothing for a sure teacher.
        other = logprobs.scatter_(1, ids, -torch.inf).logsumexp(dim=-1)
        return {
            "teacher_ids": ids.int(),
            "teacher_logprobs": top.clamp(min=_LOWEST_FLOAT16).half(),
            "teacher_other_logprob": other.clamp(min=_LOWEST_FLOAT16).half(),
        }


def _of_labels(logprobs: torch.Tensor, labels: torch.Tensor) -> Rows:
    return {"reference_logprobs": logprobs.gather(1, labels[:, None])[:, 0]}


def _joined(some: Sequence[Rows]) -> Rows:
    return {name: torch.cat([one[name] for one in some]) for name in (some[0] if some else ())}


def _load_language_model(role: str, family: Family, device: str) -> Any:
    checkpoint = family.checkpoint
    checkpoint.tensors(checkpoint.weight_files())
    kind, config = loading.load_config(checkpoint)
    name, folder = f"The {role} {checkpoint}", checkpoint.files.path("config.json").parent
    dtype = getattr(torch, working_precision(device, family.settings.precision))
    with loading.attempting(checkpoint, f"loading it as a {role}"):
        model = loading.load_whole(name, kind, folder, config, dtype, use_safetensors=True)
    # The family's encoder stands in for the tower, so one copy is enough.
    for weight in parts.tower_weights(model, "projector").values():
        weight.data = weight.new_empty(0)
    return model.eval()
