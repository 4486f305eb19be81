"""The tokenizer and encoder contracts of a checkpoint, remembered between processes."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.weights import StoredTensor, WeightsDigest, digest_weights
from mm_assets.encoders.family import Family
from mm_assets.errors import ModelError
from mm_assets.io.digests import Memo
from mm_assets.store.contract import Contract

_MEMO_VERSION = 1
"""Raise it when anything that is remembered here would come out differently."""

_RENDER_SETTINGS = ("answer_format", "system_prompt", "strip_thought_prefixes")


def tokenizer_contract(family: Family, memo: Memo) -> Contract:
    facts = vocabulary_facts(family, memo)
    render = family.render_identity() | family.settings.pick(*_RENDER_SETTINGS)
    if allowed := family.settings.allowed_special_tokens:
        render["allowed_special_tokens"] = sorted(set(allowed))
    # Making the template tries it, so that a bad one fails before any row is read.
    remember(family.checkpoint, memo, ["template", render], lambda: bool(family.template()))
    processor = dict(family.processor_identity)
    return Contract(
        kind="tokenizer",
        identity={
            "family": family.checkpoint.config["model_type"],
            **facts["identity"],
            "merge_size": processor.pop("merge_size"),
            "processor": processor,
            "render": render,
        },
        details=provenance(family, memo) | {"tokenizer_class": facts["class"]},
    )


def encoder_contract(family: Family, memo: Memo, fetch: bool) -> Contract | None:
    checkpoint = family.checkpoint
    weights = weights_digest(
        checkpoint,
        memo,
        ["tower", checkpoint.files.state(family.subfolder)],
        files=None if fetch else family.tower_files,
        tensors=family.tower_tensors,
    )
    if weights is None:
        return None
    return Contract(
        kind="encoder",
        identity={
            "family": checkpoint.config["model_type"],
            "weights": weights.sha256,
            "tower": family.tower.identity,
            "pixels": family.pixel_identity(),
            "precision": family.settings.precision,
            "outputs": {
                name: {"dtype": output.dtype, "shape": list(output.shape)}
                for name, output in family.outputs.items()
            },
        },
        details=provenance(family, memo)
        | {
            "tower": family.settings.tower,
            "weight_dtypes": weights.dtypes,
            "weights_as_bfloat16": weights.rounded_sha256,
        },
    )


def vocabulary_facts(family: Family, memo: Memo) -> dict[str, Any]:
    """The tokenizer's class name, and its share of the contract's identity."""
    checkpoint = family.checkpoint

    def read() -> dict[str, Any]:
        vocabulary = family.vocabulary()
        ids = {name: vocabulary.controls[token] for name, token in family.tokens.items()}
        pad = vocabulary.token_id(vocabulary.named.get("pad_token") or "")
        if pad is None:
            raise ModelError(
                f"The tokenizer of {checkpoint} has no padding token. Name one of its tokens as "
                "pad_token in tokenizer_config.json."
            )
        identity = vocabulary.identity() | {"special_tokens": ids | {"pad": pad}}
        return {"identity": identity, "class": vocabulary.class_name}

    facts = remember(checkpoint, memo, "vocabulary", read)
    tokens = facts["identity"]["vocab_size"]
    for name, size in _embedding_sizes(family, memo).items():
        if size is not None and size < tokens:
            raise ModelError(
                f"The tokenizer of {checkpoint} has {tokens} tokens, and the model's {name} is "
                f"only {size}. Resize the embeddings, or use the model's own tokenizer."
            )
    return facts


def provenance(family: Family, memo: Memo) -> dict[str, Any]:
    checkpoint = family.checkpoint
    return {
        "model": checkpoint.files.location,
        "revision": checkpoint.files.revision,
        "untrained": checkpoint.config.get("mm_assets_stand_in") is True,
        **_embedding_sizes(family, memo),
    }


def config_vocab_size(config: Mapping[str, Any]) -> int | None:
    return (config.get("text_config") or {}).get("vocab_size", config.get("vocab_size"))


def weights_digest(
    checkpoint: Checkpoint,
    memo: Memo,
    what: Any,
    files: Callable[[], list[str]] | None,
    tensors: Callable[[], dict[str, StoredTensor]],
) -> WeightsDigest | None:
    """None if `files` is given and one of them would have to be fetched."""
    if files is not None and memo.get(_key(checkpoint, what)) is None:
        store = checkpoint.files
        if any(store.has(name) and not store.is_on_disk(name) for name in files()):
            return None
    return WeightsDigest(
        **remember(checkpoint, memo, what, lambda: asdict(digest_weights(tensors())))
    )


def remember(checkpoint: Checkpoint, memo: Memo, what: Any, compute: Callable[[], Any]) -> Any:
    def checked() -> Any:
        checkpoint.files.require_unchanged()
        value = compute()
        checkpoint.files.require_unchanged()
        return value

    return memo.remember(_key(checkpoint, what), checked)


def _key(checkpoint: Checkpoint, what: Any) -> list[Any]:
    return ["checkpoint", _MEMO_VERSION, checkpoint.files.state(), what]


def _embedding_sizes(family: Family, memo: Memo) -> dict[str, int | None]:
    checkpoint = family.checkpoint

    def rows_of(tensor: str) -> int | None:
        try:
            return remember(checkpoint, memo, tensor, lambda: [checkpoint.rows_of(tensor)])[0]
        except ModelError:
            # The language model's files are not needed, so one that cannot be read stops nothing.
            return None

    text = checkpoint.config.get("text_config") or {}
    inputs, outputs = rows_of(family.input_embeddings), rows_of("lm_head.weight")
    tied = checkpoint.config.get("tie_word_embeddings", text.get("tie_word_embeddings"))
    return {
        "config_vocab_size": config_vocab_size(checkpoint.config),
        "input_embedding_size": inputs,
        "output_embedding_size": inputs if tied and outputs is None else outputs,
    }
