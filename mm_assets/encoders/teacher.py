"""A teacher model's contract, and its next-token distributions on the student's rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.conversation import IGNORED
from mm_assets.encoders import contracts
from mm_assets.encoders.family import Family
from mm_assets.encoders.forward import forward_arguments
from mm_assets.encoders.interface import CODES, Grid, Step
from mm_assets.encoders.registry import FAMILIES, family_class
from mm_assets.errors import ModelError, SettingsError
from mm_assets.io.digests import Memo, digest_json
from mm_assets.settings.fields import Settings
from mm_assets.store.contract import Contract, differences

if TYPE_CHECKING:
    import numpy as np
    import torch
    from PIL import Image

_POSITIONS_AT_ONCE = 64
_SHARED_SETTINGS = ("precision", "min_pixels", "max_pixels", "image_splitting")
_BOOKKEEPING = ("transformers_version", "_name_or_path")
_LOWEST_FLOAT16 = -65504.0


def teacher_family(checkpoint: Checkpoint, student: Family, memo: Memo) -> Family:
    """Refuses a teacher that cannot read the student's rows. Needs no weights."""
    kind = family_class(checkpoint.config.get("model_type"), checkpoint)
    if kind.tower_modules is None:
        able = sorted(name for name, other in FAMILIES.items() if other.tower_modules)
        raise ModelError(
            f"{checkpoint} cannot be a teacher: transformers cannot run {kind.title}'s language "
            f"model. A teacher's model_type must be one of {', '.join(able)}."
        )
    shared = [name for name in _SHARED_SETTINGS if name == "precision" or name in kind.honours]
    teacher = kind(checkpoint, Settings(**student.settings.pick(*shared)))
    ours, theirs = (
        contracts.vocabulary_facts(family, memo)["identity"] for family in (student, teacher)
    )
    if ours["vocab_fingerprint"] != theirs["vocab_fingerprint"]:
        raise ModelError(
            f"The teacher {checkpoint} has another vocab_fingerprint than {student.checkpoint} "
            f"({theirs['vocab_size']} tokens against {ours['vocab_size']}), so their token ids "
            "mean different things. Choose a teacher with the student's tokenizer."
        )
    if differing := list(differences(student.processor_identity, teacher.processor_identity)):
        listed = ", ".join(f"{name} {new} against {old}" for name, old, new in differing)
        raise ModelError(
            f"The teacher {checkpoint} would lay an image out in another number of pads than "
            f"{student.checkpoint} ({listed}). Choose a teacher with the student's image "
            "geometry; if only pixel bounds differ, set min_pixels and max_pixels for both."
        )
    if student.settings.teacher_top_k > ours["vocab_size"]:
        raise SettingsError(
            f"teacher_top_k is {student.settings.teacher_top_k}, and the vocabulary has only "
            f"{ours['vocab_size']} tokens. Lower it."
        )
    return teacher


def teacher_contract(teacher: Family, k: int, memo: Memo, fetch: bool) -> Contract | None:
    checkpoint = teacher.checkpoint

    def tensors() -> dict[str, Any]:
        teacher.tower_tensors()
        return checkpoint.tensors(checkpoint.weight_files())

    files = None if fetch else checkpoint.weight_files
    weights = contracts.weights_digest(checkpoint, memo, "all weights", files, tensors)
    if weights is None:
        return None
    vocabulary = contracts.vocabulary_facts(teacher, memo)["identity"]
    return Contract(
        kind="teacher",
        identity={
            "family": checkpoint.config["model_type"],
            "weights": weights.sha256,
            "config": digest_json(_without_bookkeeping(checkpoint.config)),
            "pixels": teacher.pixel_identity(),
            "k": k,
            "precision": teacher.settings.precision,
            "vocab_fingerprint": vocabulary["vocab_fingerprint"],
        },
        details=contracts.provenance(teacher, memo),
    )


class Teacher:
    def __init__(self, family: Family, k: int, vocab_size: int, device: str) -> None:
        self._k = k
        self._vocab_size = vocab_size
        self._encoder = family.load_encoder(device)
        self._model = _load_language_model(family)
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
            hidden = self._hidden_states(np.array(input_ids, dtype=np.int64), images, steps, grids)
            before = hidden[torch.from_numpy(targets - 1).to(hidden.device)]
            chunks = [self._summarise(some) for some in before.split(_POSITIONS_AT_ONCE)]
        ids, logprobs, other = (
            torch.cat(parts).cpu().numpy() for parts in zip(*chunks, strict=True)
        )
        if np.isnan(logprobs).any():
            raise ModelError(
                "The teacher gave logits that are not finite. Check its weights, or set precision "
                "to float32."
            )
        return {"teacher_ids": ids, "teacher_logprobs": logprobs, "teacher_other_logprob": other}

    def _hidden_states(
        self,
        input_ids: np.ndarray,
        images: Sequence[Image.Image],
        steps: Sequence[Sequence[Step]],
        grids: Sequence[Grid],
    ) -> torch.Tensor:
        import torch

        encoded = [
            self._encoder.encode(self._encoder.prepare(image, recipe), [grid])
            for image, recipe, grid in zip(images, steps, grids, strict=True)
        ]
        names = encoded[0] if encoded else ()
        features = {name: torch.cat([one[name] for one in encoded]) for name in names}
        batch = {
            "input_ids": torch.from_numpy(input_ids)[None],
            "image_grid_thw": torch.tensor([list(grid) for grid in grids]),
        }
        inputs = forward_arguments(
            self._model, batch, features.pop(CODES, torch.empty(0)), features
        )
        # The model without its head, which would make logits for the whole sequence.
        return self._model.model(**inputs, use_cache=False).last_hidden_state[0]

    def _summarise(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        import torch

        logprobs = self._model.lm_head(hidden).float().log_softmax(dim=-1)
        # Spare rows of the teacher's head may not exist in the student's: they count as "other".
        top, ids = logprobs[:, : self._vocab_size].topk(self._k)
        # Summed from the rest, since 1 minus the top's mass cancels to nothing for a sure teacher.
        other = logprobs.scatter_(1, ids, -torch.inf).logsumexp(dim=-1)
        return ids.int(), top.clamp(min=_LOWEST_FLOAT16).half(), other.clamp(_LOWEST_FLOAT16).half()


def _load_language_model(family: Family) -> Any:
    import torch
    from transformers import AutoModelForImageTextToText
    from transformers.utils import logging

    checkpoint = family.checkpoint
    checkpoint.tensors(checkpoint.weight_files())
    showing_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        model, report = AutoModelForImageTextToText.from_pretrained(
            checkpoint.files.path("config.json").parent,
            dtype=getattr(torch, family.settings.precision),
            trust_remote_code=False,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    finally:
        if showing_bars:
            logging.enable_progress_bar()
    # transformers fills what it cannot load with random numbers, and only warns.
    unloaded = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    if unloaded:
        raise ModelError(
            f"The teacher {checkpoint} has missing or misshapen weights: "
            f"{', '.join(unloaded[:3])}. Use a complete checkpoint."
        )
    for name in family.tower_modules or ():
        # The family's encoder stands in for the tower, so one copy is enough.
        model.set_submodule(name, torch.nn.Identity())
    return model.eval()


def _without_bookkeeping(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        name: _without_bookkeeping(value)
        for name, value in config.items()
        if name not in _BOOKKEEPING
    }
