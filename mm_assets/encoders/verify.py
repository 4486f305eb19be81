"""Whether a trainer's tokenizer and model are the ones that a cache was made for."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import Tokenizer

from mm_assets.chat.vocabulary import Vocabulary, tokenizer_identity
from mm_assets.checkpoints.checkpoint import Checkpoint, open_checkpoint
from mm_assets.checkpoints.weights import FLOAT_TYPES, digest_live_weights
from mm_assets.encoders import contracts
from mm_assets.encoders.forward.arguments import unwrapped, without_adapters
from mm_assets.encoders.registry import SPECIAL
from mm_assets.encoders.special import SpecialFamily
from mm_assets.encoders.transformers.family import AnyModel
from mm_assets.errors import ModelError
from mm_assets.io.digests import Memo, digest_bytes
from mm_assets.libraries import require_library
from mm_assets.settings.fields import Settings
from mm_assets.store.contract import Contract, differences

UNCOMPARED = "give the checkpoint's folder instead"
_BY_SETTINGS = ("size", "min_pixels", "max_pixels", "do_image_splitting")
_TOKEN_SETTINGS = {"image_pad": "image_token_id"}
_OTHER_WEIGHTS = "model: the vision tower's weights are not the ones that made the cache's codes"


def mismatches(
    tokenizer_contract: Contract,
    encoder_contract: Contract,
    *,
    tokenizer: Any = None,
    model: Any = None,
) -> list[str]:
    """One sentence for each difference. Either argument is a live object, a folder or a Hub id.

    What a build's settings may decide (precision, formats, pixel bounds) is not compared.
    """
    found: list[str] = []
    if not _special(encoder_contract):
        require_library("transformers", "5.27", "Verifying a cache from the general path")
    if tokenizer is not None:
        found += _tokenizer_mismatches(tokenizer_contract, encoder_contract, tokenizer)
    if isinstance(model, str | os.PathLike):
        found += _checkpoint_mismatches(tokenizer_contract, encoder_contract, _open(model))
    elif model is not None:
        found += _live_model_mismatches(tokenizer_contract, encoder_contract, unwrapped(model))
    return found


def _special(encoder: Contract) -> type[SpecialFamily] | None:
    return None if "cut" in encoder.identity else SPECIAL[encoder.identity["family"]]


def _open(location: str | os.PathLike[str]) -> Checkpoint:
    return open_checkpoint(os.fspath(location), None, Memo(None))


def _tokenizer_mismatches(contract: Contract, encoder: Contract, tokenizer: Any) -> Iterator[str]:
    if isinstance(tokenizer, str | os.PathLike):
        checkpoint = _open(tokenizer)
        if special := _special(encoder):
            actual = Vocabulary(checkpoint, special.tokens.values()).identity()
        else:
            from mm_assets.encoders.transformers.loading import load_tokenizer

            actual = tokenizer_identity(load_tokenizer(checkpoint).backend_tokenizer)
        try:
            template = checkpoint.chat_template()
        except ModelError:
            template = None
    else:
        backend = getattr(getattr(tokenizer, "tokenizer", tokenizer), "backend_tokenizer", None)
        if backend is None:
            raise ModelError(
                f"A {type(tokenizer).__name__} cannot be checked as a tokenizer. Give a "
                "transformers tokenizer or processor, a folder or a Hub id."
            )
        actual = tokenizer_identity(_as_saved(backend, contract))
        # A bare tokenizer may carry a text-only template beside the processor's.
        template = tokenizer.chat_template if hasattr(tokenizer, "tokenizer") else None
    actual.pop("control_tokens", None)
    yield from _differing("tokenizer", {name: contract.identity[name] for name in actual}, actual)
    cached = contract.identity["render"].get("template_sha256")
    if cached and isinstance(template, str) and cached != digest_bytes(template.encode()):
        yield "tokenizer: the chat template is not the one that the cache was rendered with"


def _as_saved(tokenizer: Tokenizer, contract: Contract) -> Tokenizer:
    """Idefics3's processor appends this token where a checkpoint, such as Docling's, lacks it."""
    if tokenizer.token_to_id("<end_of_utterance>") != contract.identity["vocab_size"]:
        return tokenizer
    saved = json.loads(tokenizer.to_str())
    saved["added_tokens"] = [
        t for t in saved["added_tokens"] if t["content"] != "<end_of_utterance>"
    ]
    return Tokenizer.from_str(json.dumps(saved))


def _checkpoint_mismatches(
    tokenizer: Contract, encoder: Contract, checkpoint: Checkpoint
) -> Iterator[str]:
    if problems := list(_config_mismatches(tokenizer, encoder, checkpoint.config)):
        yield from problems
        return
    tower, special = encoder.details["tower"], _special(encoder)
    # A checkpoint saved by a trainer has only the root's copy of the tower.
    has_copy = checkpoint.files.has(f"{tower}/config.json")
    chosen = {"tower": tower if has_copy else "root", "cut": encoder.identity.get("cut")}
    settings = Settings.model_validate({name: value for name, value in chosen.items() if value})
    family = (special or AnyModel)(checkpoint, settings, Memo(None))
    if not special:
        yield from _differing("model: tower", encoder.identity["tower"], family.tower_identity())
    cached, given = (
        {name: value for name, value in pixels.items() if name not in _BY_SETTINGS}
        for pixels in (encoder.identity["pixels"], family.pixel_identity())
    )
    yield from _differing("model: pixels", cached, given)
    weights = family.weigh_tower()
    if weights.sha256 == encoder.identity["weights"]:
        return
    # The same tower, saved again in another type.
    retyped = weights.dtypes != encoder.details["weight_dtypes"]
    if not (retyped and weights.rounded_sha256 == encoder.details["weights_as_bfloat16"]):
        yield _OTHER_WEIGHTS


def _live_model_mismatches(tokenizer: Contract, encoder: Contract, model: Any) -> Iterator[str]:
    import torch

    if not (isinstance(model, torch.nn.Module) and hasattr(model, "config")):
        raise ModelError(
            f"A {type(model).__name__} cannot be checked as a model. Give a transformers model, "
            "a folder or a Hub id."
        )
    model = without_adapters(model)
    config = model.config.to_dict()
    if problems := list(_config_mismatches(tokenizer, encoder, config)):
        yield from problems
        return
    if special := _special(encoder):
        tower, state = special.tower_of(config), model.state_dict()
        tensors = {name: state.get(tower.prefix + name) for name in tower.shapes}
        shapes: Mapping[str, Any] = tower.shapes
    else:
        from mm_assets.encoders.transformers import identity, parts

        given = identity.tower_identity(model.config)
        yield from _differing("model: tower", encoder.identity["tower"], given)
        tensors = parts.tower_weights(model, encoder.identity["cut"])
        tensors = {name: one for name, one in tensors.items() if one.is_floating_point()}
        shapes = {n: one.shape for n, one in tensors.items() if one.numel() and "lora_" not in n}
    for name, tensor in tensors.items():
        if tensor is None or tensor.is_meta or tuple(tensor.shape) != shapes.get(name):
            yield (
                f"model: the tower cannot be compared, as {name} is absent, wrapped or sharded; "
                f"{UNCOMPARED}"
            )
            return
    types = {tensor.dtype for tensor in tensors.values()}
    stored, *others = encoder.details["weight_dtypes"]
    stored_type = getattr(torch, FLOAT_TYPES[stored][0])
    if not others and types <= {stored_type, torch.float32}:
        # Loading lost nothing, so the values must go back to the stored ones without rounding.
        same = digest_live_weights(tensors, stored) == encoder.identity["weights"] and all(
            torch.equal(tensor.to(stored_type).to(tensor.dtype), tensor)
            for tensor in tensors.values()
        )
    elif types <= {torch.bfloat16, torch.float32}:
        same = digest_live_weights(tensors, "BF16") == encoder.details["weights_as_bfloat16"]
    else:
        names = " and ".join(sorted(map(str, types)))
        yield f"model: a tower in {names} cannot be compared; {UNCOMPARED}"
        return
    if not same:
        yield _OTHER_WEIGHTS


def _config_mismatches(
    tokenizer: Contract, encoder: Contract, config: Mapping[str, Any]
) -> Iterator[str]:
    model_type = encoder.identity["family"]
    if config.get("model_type") != model_type:
        yield from _differing("model", {"type": model_type}, {"type": config.get("model_type")})
        return
    special = _special(encoder)
    if special:
        given = special.tower_of(config).identity
        yield from _differing("model: tower", encoder.identity["tower"], given)
    for name, id_ in tokenizer.identity["special_tokens"].items():
        setting = (special.token_settings if special else _TOKEN_SETTINGS).get(name, "")
        if config.get(setting) is not None:
            yield from _differing("model", {setting: id_}, {setting: config[setting]})
    rows = contracts.config_vocab_size(config)
    tokens = contracts.embedded_tokens(tokenizer.identity)
    if rows is not None and rows < tokens:
        yield f"model: vocab_size is {rows}, too few for the cache's {tokens} tokens"


def _differing(subject: str, cached: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[str]:
    separator = "." if ":" in subject else ": "
    for name, old, new in differences(cached, given):
        yield f"{subject}{separator}{name} is {_short(new)}, and the cache has {_short(old)}"


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
