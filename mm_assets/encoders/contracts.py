"""The tokenizer and encoder contracts of a checkpoint, remembered between processes."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.weights import WeightsDigest
from mm_assets.encoders.family import Family, tower_subfolder
from mm_assets.errors import ModelError
from mm_assets.store.contract import Contract

_RENDER_SETTINGS = ("answer_format", "system_prompt", "strip_thought_prefixes")
_INPUT_EMBEDDINGS = {
    "idefics3": "model.text_model.embed_tokens.weight",
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe", "uniar"), "model.language_model.embed_tokens.weight"
    ),
}


def tokenizer_contract(family: Family) -> Contract:
    facts = vocabulary_facts(family)
    render = family.render_identity() | family.settings.pick(*_RENDER_SETTINGS)
    if allowed := family.settings.allowed_special_tokens:
        render["allowed_special_tokens"] = sorted(set(allowed))
    if variables := family.settings.template_variables:
        render["template_variables"] = variables
    # Making the template tries it, so that a bad one fails before any row is read.
    family.checkpoint.remember(["templates", render], lambda: bool(family.template()))
    processor = dict(family.geometry.identity)
    return Contract(
        kind="tokenizer",
        identity={
            "family": family.checkpoint.config["model_type"],
            **facts["identity"],
            "merge_size": processor.pop("merge_size"),
            "processor": processor,
            "render": render,
        },
        details=provenance(family.checkpoint) | {"tokenizer_class": facts["class"]},
    )


def encoder_contract(family: Family, fetch: bool) -> Contract | None:
    outputs, settings, recipe = family.stored_outputs(), family.settings, family.recipe()
    checkpoint, files = family.checkpoint, None if fetch else family.tower_files
    what = ["tower weights", settings.cut, checkpoint.files.state(tower_subfolder(settings))]
    weights = weights_digest(checkpoint, what, files, family.weigh_tower)
    if weights is None:
        return None
    # Outside the identity, which caches without clips keep. A clip's key covers its processor.
    video = {name: value for name, value in family.video().items() if name != "recipe"}
    return Contract(
        kind="encoder",
        identity={
            "family": checkpoint.config["model_type"],
            "weights": weights.sha256,
            "tower": family.tower_identity(),
            "pixels": family.geometry.pixels,
            "precision": settings.precision,
            "outputs": {
                name: {"dtype": output.dtype, "shape": list(output.shape)}
                for name, output in outputs.items()
            },
            **({"cut": settings.cut} if family.geometry.runs_processor else {}),
        },
        details={
            **provenance(checkpoint),
            "tower": settings.tower,
            "weight_dtypes": weights.dtypes,
            "weights_as_bfloat16": weights.rounded_sha256,
            **({"recipe": recipe} if recipe else {}),
            **({} if "refusal" in video else {"video": video}),
        },
    )


def vocabulary_facts(family: Family) -> dict[str, Any]:
    """The tokenizer's class name, and its share of the contract's identity."""
    checkpoint = family.checkpoint

    def read() -> dict[str, Any]:
        vocabulary = family.vocabulary()
        ids = {name: vocabulary.controls[token] for name, token in family.geometry.tokens.items()}
        pad = vocabulary.token_id(vocabulary.named.get("pad_token") or "")
        if pad is None:
            raise ModelError(
                f"The tokenizer of {checkpoint} has no padding token. Name one of its tokens as "
                "pad_token in tokenizer_config.json."
            )
        identity = vocabulary.identity() | {"special_tokens": ids | {"pad": pad}}
        return {"identity": identity, "class": vocabulary.class_name}

    reader = version("transformers") if family.geometry.runs_processor else None
    facts = checkpoint.remember(["vocabulary", reader], read)
    tokens = embedded_tokens(facts["identity"])
    for name, size in _embedding_sizes(checkpoint).items():
        if size is not None and size < tokens:
            raise ModelError(
                f"The tokenizer of {checkpoint} has {tokens} tokens, and the model's {name} is "
                f"only {size}. Resize the embeddings, or use the model's own tokenizer."
            )
    return facts


def embedded_tokens(identity: Mapping[str, Any]) -> int:
    """Some models leave the image pad out of their table, since features take its place."""
    count = identity["vocab_size"]
    return count - (identity["special_tokens"]["image_pad"] == count - 1)


def provenance(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "model": checkpoint.files.location,
        "revision": checkpoint.files.revision,
        "untrained": checkpoint.config.get("mm_assets_stand_in") is True,
        **_embedding_sizes(checkpoint),
    }


def config_vocab_size(config: Mapping[str, Any]) -> int | None:
    return (config.get("text_config") or {}).get("vocab_size", config.get("vocab_size"))


def weights_digest(
    checkpoint: Checkpoint,
    what: Any,
    files: Callable[[], list[str]] | None,
    weigh: Callable[[], WeightsDigest],
) -> WeightsDigest | None:
    """None if `files` is given and one of them would have to be fetched."""
    if files is not None and not checkpoint.remembers(what):
        store = checkpoint.files
        if any(store.has(name) and not store.is_on_disk(name) for name in files()):
            return None
    return WeightsDigest(**checkpoint.remember(what, lambda: asdict(weigh())))


def _embedding_sizes(checkpoint: Checkpoint) -> dict[str, int | None]:
    def rows_of(tensor: str) -> int | None:
        # The language model's files are not needed, so one that cannot be read stops nothing.
        with suppress(ModelError):
            return checkpoint.remember(tensor, lambda: [checkpoint.rows_of(tensor)])[0]
        return None

    sizes = {"config_vocab_size": config_vocab_size(checkpoint.config)}
    if table := _INPUT_EMBEDDINGS.get(checkpoint.config["model_type"]):
        inputs, outputs = rows_of(table), rows_of("lm_head.weight")
        tie = "tie_word_embeddings"
        tied = outputs is None and checkpoint.config.get(tie, checkpoint.language_setting(tie))
        sizes |= {
            "input_embedding_size": inputs,
            "output_embedding_size": inputs if tied else outputs,
        }
    return sizes
