"""Whether a teacher or a reference model can read the student's rows, and its contract."""

from typing import Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.weights import WeightsDigest, digest_weights
from mm_assets.encoders import contracts
from mm_assets.encoders.family import Family
from mm_assets.encoders.interface import UNIAR
from mm_assets.encoders.transformers.family import ARITHMETIC, PROCESSOR_SETTINGS, AnyModel
from mm_assets.errors import ModelError, SettingsError
from mm_assets.io.digests import digest_json
from mm_assets.settings.fields import Settings
from mm_assets.store.contract import Contract, differences

_BOOKKEEPING = ("transformers_version", "_name_or_path")


def scorer_family(role: str, checkpoint: Checkpoint, student: Family) -> Family:
    """Refuses a model that cannot read the student's rows. Needs no weights."""
    if (model_type := str(checkpoint.config.get("model_type"))) == UNIAR:
        raise ModelError(
            f"{checkpoint} cannot be a {role}: transformers cannot run UniAR's language model. "
            "Choose a model that it can."
        )
    honours = ARITHMETIC[model_type].honours if model_type in ARITHMETIC else PROCESSOR_SETTINGS
    shared = {*PROCESSOR_SETTINGS} & {*student.honours} & {*honours}
    settings = Settings(**student.settings.pick("precision", *shared))
    # It gets the student's requests, which have no sizes if the student's processor is run.
    scorer = AnyModel(checkpoint, settings, student.geometry.runs_processor)
    ours, theirs = (contracts.vocabulary_facts(family)["identity"] for family in (student, scorer))
    if ours["vocab_fingerprint"] != theirs["vocab_fingerprint"]:
        raise ModelError(
            f"The {role} {checkpoint} has another vocab_fingerprint than {student.checkpoint} "
            f"({theirs['vocab_size']} tokens against {ours['vocab_size']}), so their token ids "
            f"mean different things. Choose a {role} with the student's tokenizer."
        )
    if differing := list(differences(*map(_pad_counts, (student, scorer)))):
        listed = ", ".join(f"{name} {new} against {old}" for name, old, new in differing)
        bounds = "; if only pixel bounds differ, set min_pixels and max_pixels for both"
        raise ModelError(
            f"The {role} {checkpoint} would give an image another number of pads than "
            f"{student.checkpoint} ({listed}). Choose a {role} with the student's image "
            f"geometry{bounds * student.geometry.takes_pixel_bounds()}."
        )
    if role == "teacher" and student.settings.teacher_top_k > ours["vocab_size"]:
        raise SettingsError(
            f"teacher_top_k is {student.settings.teacher_top_k}, and the vocabulary has only "
            f"{ours['vocab_size']} tokens. Lower it."
        )
    return scorer


def require_same_clips(role: str, scorer: Family, student: Family) -> None:
    """The scorer is given the frames and sizes that the student's video processor chose."""
    theirs = scorer.video()
    if theirs.get("processor") != student.video().get("processor"):
        cause = theirs.get("refusal", "its video processor has another config")
        raise ModelError(
            f"The data has clips, and the {role} {scorer.checkpoint} cannot take those of "
            f"{student.checkpoint}: {cause}. Choose a {role} with the student's video processor."
        )


def _pad_counts(family: Family) -> dict[str, int]:
    """Of pictures of several sizes, with no resizing but the processor's."""

    def count() -> dict[str, int]:
        kind: Any = type(family)
        own = kind(family.checkpoint, Settings(**settings)).geometry
        sizes = ((30, 20), (640, 480), (300, 1000), (3000, 2000))
        return {f"{w}x{h}": own.sizing(w, h, "observation", None).positions for w, h in sizes}

    settings = {"profile": "checkpoint", **family.settings.pick(*PROCESSOR_SETTINGS)}
    return family.checkpoint.remember(["pad counts", settings], count)


def scorer_contract(role: str, scorer: Family, own: dict[str, Any], fetch: bool) -> Contract | None:
    checkpoint = scorer.checkpoint

    def weigh() -> WeightsDigest:
        scorer.weigh_tower()
        return digest_weights(checkpoint.tensors(checkpoint.weight_files()))

    files = None if fetch else checkpoint.weight_files
    weights = contracts.weights_digest(checkpoint, "all weights", files, weigh)
    if weights is None:
        return None
    vocabulary = contracts.vocabulary_facts(scorer)["identity"]
    return Contract(
        kind=role,
        identity={
            "family": checkpoint.config["model_type"],
            "weights": weights.sha256,
            "config": digest_json(_without_bookkeeping(checkpoint.config)),
            "pixels": scorer.geometry.pixels,
            **own,
            "precision": scorer.settings.precision,
            "vocab_fingerprint": vocabulary["vocab_fingerprint"],
        },
        details=contracts.provenance(checkpoint),
    )


def _without_bookkeeping(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        name: _without_bookkeeping(value)
        for name, value in config.items()
        if name not in _BOOKKEEPING
    }
