"""Whether a teacher can read the student's rows, and its contract."""

from typing import Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.memo import remember
from mm_assets.checkpoints.weights import WeightsDigest, digest_weights
from mm_assets.encoders import contracts
from mm_assets.encoders.family import Family
from mm_assets.encoders.registry import family_class
from mm_assets.encoders.transformers.family import AnyModel
from mm_assets.errors import ModelError, SettingsError
from mm_assets.io.digests import digest_json
from mm_assets.settings.fields import Settings
from mm_assets.store.contract import Contract, differences

_SHARED_SETTINGS = ("precision", "min_pixels", "max_pixels", "image_splitting")
_BOOKKEEPING = ("transformers_version", "_name_or_path")


def teacher_family(checkpoint: Checkpoint, student: Family) -> Family:
    """Refuses a teacher that cannot read the student's rows. Needs no weights."""
    kind = family_class(checkpoint.config.get("model_type"))
    if not kind.in_transformers:
        raise ModelError(
            f"{checkpoint} cannot be a teacher: transformers cannot run {kind.title}'s language "
            "model. Choose a model that it can."
        )
    # A special case follows pixel steps, which the general path leaves to the processor.
    kind = AnyModel if isinstance(student, AnyModel) else kind
    shared = [name for name in _SHARED_SETTINGS if name == "precision" or name in kind.honours]
    teacher = kind(checkpoint, Settings(**student.settings.pick(*shared)), student.memo)
    ours, theirs = (contracts.vocabulary_facts(family)["identity"] for family in (student, teacher))
    if ours["vocab_fingerprint"] != theirs["vocab_fingerprint"]:
        raise ModelError(
            f"The teacher {checkpoint} has another vocab_fingerprint than {student.checkpoint} "
            f"({theirs['vocab_size']} tokens against {ours['vocab_size']}), so their token ids "
            "mean different things. Choose a teacher with the student's tokenizer."
        )
    layouts = [one.processor_identity for one in (student, teacher)]
    if isinstance(teacher, AnyModel):
        layouts = [_layout(one) for one in (student, teacher)]
    if differing := list(differences(*layouts)):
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


def _layout(family: Family) -> dict[str, Any]:
    """The pads of pictures of several sizes, as the checkpoint's processor counts them."""

    def count() -> dict[str, int]:
        own = type(family)(family.checkpoint, Settings(**settings), family.memo).geometry
        sizes = ((30, 20), (640, 480), (300, 1000), (3000, 2000))
        return {f"{w}x{h}": own.sizing(w, h, "observation", None).positions for w, h in sizes}

    settings = {"profile": "checkpoint", **family.settings.pick(*_SHARED_SETTINGS)}
    return remember(family.checkpoint, family.memo, ["layout", settings], count)


def teacher_contract(teacher: Family, k: int, fetch: bool) -> Contract | None:
    checkpoint = teacher.checkpoint

    def weigh() -> WeightsDigest:
        teacher.weigh_tower()
        return digest_weights(checkpoint.tensors(checkpoint.weight_files()))

    files = None if fetch else checkpoint.weight_files
    weights = contracts.weights_digest(teacher, "all weights", files, weigh)
    if weights is None:
        return None
    vocabulary = contracts.vocabulary_facts(teacher)["identity"]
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
        details=contracts.provenance(teacher),
    )


def _without_bookkeeping(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        name: _without_bookkeeping(value)
        for name, value in config.items()
        if name not in _BOOKKEEPING
    }
