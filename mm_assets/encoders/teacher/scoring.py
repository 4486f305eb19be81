"""A whole model's next-token distributions on the student's rows."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.conversation import IGNORED, Request
from mm_assets.encoders.contracts import vocabulary_facts
from mm_assets.encoders.family import Family
from mm_assets.encoders.forward.arguments import forward_arguments
from mm_assets.encoders.forward.arrival import require_arrival
from mm_assets.encoders.interface import CODES, PICTURES, RECIPE
from mm_assets.encoders.running.devices import attention_without_plans, working_precision
from mm_assets.encoders.teacher.adapter import put_on
from mm_assets.encoders.transformers import loading, parts
from mm_assets.encoders.transformers.projector import on_input
from mm_assets.errors import ModelError

Rows = dict[str, torch.Tensor]
Scores = dict[str, np.ndarray]

_CPU_TOKENS, _GPU_TOKENS = 1024, 8192
_FEWEST_LOGITS, _TOKENS_FOR_A_LOGIT = 64, 16
"""A position's logits take about as much memory as this many tokens in a layer."""
_LOWEST_FLOAT16 = -65504.0


class Reply(NamedTuple):
    ids: np.ndarray
    """With the prompt."""
    labels: np.ndarray
    requests: Sequence[Request]
    features: Sequence[Mapping[str, np.ndarray]]
    """Of each request, as `encode_images` gives them."""
    place: str


class Scorer:
    """Row j of a result is about the j-th position whose label is not -100."""

    def __init__(
        self, role: str, family: Family, adapter: Checkpoint | None, top_k: int, device: str
    ) -> None:
        self.role, self._k, self.device = role, top_k, device
        self.max_tokens = _CPU_TOKENS if device == "cpu" else _GPU_TOKENS
        """In a batch, with padding. It is lowered when memory runs out."""
        vocabulary = vocabulary_facts(family)["identity"]
        self._vocab_size, self._pad = vocabulary["vocab_size"], vocabulary["special_tokens"]["pad"]
        self._head_is_plain: bool | None = None
        self.encoder = family.load_encoder(device, clips=True)
        self._family, self._recipe = family, family.recipe()
        self._type = getattr(torch, working_precision(device, family.settings.precision))
        self._model = _load_language_model(role, family, adapter, self._type)
        for parameter in self._model.parameters():
            # A copy even on the CPU, where transformers leaves weights mapped from their file.
            parameter.data = parameter.data.to(device, copy=True)
        self._model.to(device)
        family.checkpoint.files.require_unchanged()

    @property
    def can_shrink(self) -> bool:
        """Whether one reply alone would take less memory under a lower `max_tokens`."""
        return self.max_tokens // _TOKENS_FOR_A_LOGIT > _FEWEST_LOGITS

    def score(self, batch: Sequence[Reply]) -> list[Scores]:
        """Nothing is read from the device between the forward and the batch's last score."""
        targets = [np.flatnonzero(np.asarray(reply.labels) != IGNORED) for reply in batch]
        if any(0 in places[:1] for places in targets):
            raise ValueError("the first position is supervised, and nothing predicts it")
        width = max(len(reply.ids) for reply in batch)
        flat = np.concatenate([row * width + places for row, places in enumerate(targets)])
        at_once = max(_FEWEST_LOGITS, self.max_tokens // _TOKENS_FOR_A_LOGIT)
        with torch.inference_mode(), attention_without_plans(self.device):
            all_places, inputs = torch.from_numpy(flat).to(self.device), self._inputs(batch)
            (hidden, head), ids = self._hidden_states(inputs), inputs["input_ids"].flatten()
            chunks = [
                self._of_logits(head(hidden[places - 1]), ids[places])
                for places in all_places.split(at_once)
            ]
            ends = np.cumsum(list(map(len, targets)))[:-1]
            pieces = {
                name: np.split(torch.cat([one[name] for one in chunks]).cpu().numpy(), ends)
                for name in chunks[0]
            }
        scores = [{name: some[row] for name, some in pieces.items()} for row in range(len(batch))]
        for reply, own in zip(batch, scores, strict=True):
            # One logit that is NaN or infinitely high makes NaN of its position's sum, and scores.
            if any(np.isnan(values).any() for values in own.values()):
                raise ModelError(
                    f"The {self.role} gave logits that are not finite for {reply.place}. Check its "
                    "weights, or set precision to float32."
                )
        return scores

    def _inputs(self, batch: Sequence[Reply]) -> dict[str, Any]:
        """Padded on the right, which leaves each token its position."""
        ids = [torch.tensor(reply.ids, dtype=torch.int64) for reply in batch]
        padded = {
            "input_ids": pad_sequence(ids, True, self._pad),
            "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), True),
            **self._describe([request for reply in batch for request in reply.requests]),
        }
        features = [one for reply in batch for one in reply.features]
        rows = {
            name: torch.from_numpy(np.concatenate([one[name] for one in features])).view(self._type)
            for name in (features[0] if features else ())
        }
        inputs = forward_arguments(self._model, padded, rows.get(CODES, torch.empty(0)), rows)
        require_arrival(self._model, inputs)
        return inputs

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
            seen.append(hidden)
            return hidden[:, -1:]

        def through_forward(hidden: torch.Tensor) -> torch.Tensor:
            with on_input(head, lambda _: hidden[None]):
                return model(input_ids=inputs["input_ids"][:1, -1:], use_cache=False).logits[0]

        with on_input(head, keep):
            last = model(**inputs, use_cache=False).logits
        if self._head_is_plain is None:  # Some models cap or scale their logits after the head.
            self._head_is_plain = torch.equal(last.float(), head(seen[0][:, -1:]).float())
        return seen[0].flatten(0, 1), head if self._head_is_plain else through_forward

    def _of_logits(self, logits: torch.Tensor, labels: torch.Tensor) -> Rows:
        logprobs = logits.float().log_softmax(dim=-1)
        if self.role != "teacher":
            return {"reference_logprobs": logprobs.gather(1, labels[:, None])[:, 0]}
        # Spare rows of the teacher's head may not exist in the student's: they count as "other".
        top, ids = logprobs[:, : self._vocab_size].topk(self._k)
        # Summed from the rest, since 1 minus the top's mass cancels to nothing for a sure teacher.
        other = logprobs.scatter_(1, ids, -torch.inf).logsumexp(dim=-1)
        return {
            "teacher_ids": ids.int(),
            "teacher_logprobs": top.clamp(min=_LOWEST_FLOAT16).half(),
            "teacher_other_logprob": other.clamp(min=_LOWEST_FLOAT16).half(),
        }


def _load_language_model(
    role: str, family: Family, adapter: Checkpoint | None, dtype: torch.dtype
) -> Any:
    checkpoint = family.checkpoint
    checkpoint.tensors(checkpoint.weight_files())
    kind, config = loading.load_config(checkpoint)
    name, folder = f"The {role} {checkpoint}", checkpoint.files.path("config.json").parent
    with loading.attempting(checkpoint, f"loading it as a {role}"):
        model = loading.load_whole(name, kind, folder, config, dtype, use_safetensors=True)
    if adapter:
        put_on(model, adapter)
    # The family's encoder stands in for the tower, so one copy is enough.
    for weight in parts.tower_weights(model, "projector").values():
        weight.data = weight.new_empty(0)
    return model.eval()
