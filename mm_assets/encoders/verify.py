"""Whether a trainer's tokenizer and model are the ones that a cache was made for."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from mm_assets.chat.preamble import peeled
from mm_assets.chat.vocabulary import Vocabulary, tokenizer_identity
from mm_assets.checkpoints.checkpoint import Checkpoint, open_checkpoint
from mm_assets.checkpoints.weights import FLOAT_TYPES, LazyWeights
from mm_assets.encoders import contracts
from mm_assets.encoders.family import Family
from mm_assets.encoders.forward.arguments import unwrapped, without_adapters
from mm_assets.encoders.registry import SPECIAL
from mm_assets.encoders.special import SpecialFamily
from mm_assets.encoders.transformers.family import AnyModel
from mm_assets.errors import MMAssetsError, ModelError
from mm_assets.io.digests import Memo, digest_bytes
from mm_assets.libraries import require_library
from mm_assets.settings.fields import Settings
from mm_assets.store.contract import Contract, differences

if TYPE_CHECKING:
    from mm_assets.encoders.live_tower import LiveTower

UNCOMPARED = "model: the tower cannot be compared"
_BY_SETTINGS = ("size", "min_pixels", "max_pixels", "do_image_splitting")
_OF_A_CALL = re.compile(r"\.(output_hidden_states|output_attentions|return_dict) is")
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


def _open(location: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    return open_checkpoint(os.fspath(location), revision, Memo(None))


def cached_template(processor: Any, render: Mapping[str, Any]) -> str | None:
    """The processor's template as the cache used it, if the processor has that one."""
    source = processor.chat_template
    return _as_cached(source.get("default") if isinstance(source, dict) else source, render)


def _as_cached(source: str | None, render: Mapping[str, Any]) -> str | None:
    """A trainer saves a template with a preamble."""
    forms = peeled(source) if source else ()
    return next((f for f in forms if digest_bytes(f.encode()) == render["template_sha256"]), None)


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
    render = contract.identity["render"]
    if (
        "template_sha256" in render
        and isinstance(template, str)
        and not _as_cached(template, render)
    ):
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
    family = _family(encoder, checkpoint)
    if not _special(encoder):
        yield from _differing("model: tower", encoder.identity["tower"], family.tower_identity())
    cached, given = (
        {name: value for name, value in pixels.items() if name not in _BY_SETTINGS}
        for pixels in (encoder.identity["pixels"], family.pixel_identity())
    )
    yield from _differing("model: pixels", cached, given)
    if not _has_weights(encoder, family):
        yield _OTHER_WEIGHTS


def _family(encoder: Contract, checkpoint: Checkpoint) -> Family:
    tower = encoder.details["tower"]
    # A checkpoint saved by a trainer has only the root's copy of the tower.
    has_copy = checkpoint.files.has(f"{tower}/config.json")
    chosen = {"tower": tower if has_copy else "root", "cut": encoder.identity.get("cut")}
    settings = Settings.model_validate({name: value for name, value in chosen.items() if value})
    return (_special(encoder) or AnyModel)(checkpoint, settings, Memo(None))


def _has_weights(encoder: Contract, family: Family) -> bool:
    weights = family.weigh_tower()
    # The same tower, saved again in another type.
    retyped = weights.dtypes != encoder.details["weight_dtypes"]
    return weights.sha256 == encoder.identity["weights"] or (
        retyped and weights.rounded_sha256 == encoder.details["weights_as_bfloat16"]
    )


def _live_model_mismatches(tokenizer: Contract, encoder: Contract, model: Any) -> Iterator[str]:
    import torch

    if not (isinstance(model, torch.nn.Module) and hasattr(model, "config")):
        raise ModelError(
            f"A {type(model).__name__} cannot be checked as a model. Give a transformers model, "
            "a folder or a Hub id."
        )
    model = without_adapters(model)
    problems = list(_config_mismatches(tokenizer, encoder, model.config.to_dict()))
    yield from problems or tower_mismatches(encoder, model)


def tower_mismatches(encoder: Contract, model: Any) -> Iterator[str]:
    """Of a loaded model without its wrappers."""
    from mm_assets.encoders.live_tower import LiveTower

    config, special = model.config.to_dict(), _special(encoder)
    if problems := list(_shape_mismatches(encoder, config)):
        yield from problems
        return
    if not special:
        from mm_assets.encoders.transformers.identity import tower_identity

        lines = _differing("model: tower", encoder.identity["tower"], tower_identity(model.config))
        yield from (line for line in lines if not _OF_A_CALL.search(line))
    live = LiveTower(model, encoder, special.tower_of(config) if special else None)
    if live.adapted:
        yield f"model: the adapter on {live.adapted[0]} may change the vision tower"
    if (same := live.has_digest()) is None:
        yield from _through_checkpoints(encoder, model, live)
    elif not same and not _is_as_loaded(encoder, model, live):
        yield _OTHER_WEIGHTS


def _is_as_loaded(encoder: Contract, model: Any, live: "LiveTower") -> bool:
    """A right tower lacks the digest once it has been in float16, or has had a part deleted."""
    with suppress(MMAssetsError):
        saved = _saved_weights(encoder, *_origin(model)) if model.name_or_path else None
        return saved is not None and live.weights.keys() <= saved.keys() and live.came_from(saved)
    return False


def _origin(model: Any) -> tuple[str, str | None]:
    return model.name_or_path, getattr(model.config, "_commit_hash", None)


def _through_checkpoints(encoder: Contract, model: Any, live: "LiveTower") -> Iterator[str]:
    """For a tower that is sharded, quantised or in float16: a checkpoint has the digest.

    The model's own checkpoint vouches for weights that cannot be read. The cache's serves where
    that one is itself quantised, and only if every weight can be held against it.
    """
    origin, cause = model.name_or_path, "it was not loaded from a checkpoint"
    places = [_origin(model)] if origin else []
    if live.weights:
        places.append((encoder.details["model"], encoder.details["revision"]))
    verdict = None
    for number, (location, revision) in enumerate(places):
        is_origin = bool(origin) and not number
        try:
            saved = _saved_weights(encoder, location, revision)
        except MMAssetsError as error:
            cause = f"its checkpoint cannot stand in for it ({error})" if is_origin else cause
            continue
        if saved is not None and (is_origin or live.covers(saved)):
            yield from () if live.came_from(saved) else [_OTHER_WEIGHTS]
            return
        verdict = _OTHER_WEIGHTS if is_origin else verdict
    yield verdict or (
        f"{UNCOMPARED}, as it is sharded, quantised, in float16 or incomplete, and {cause}; load "
        "it from the checkpoint that the cache was built for"
    )


def _saved_weights(
    encoder: Contract, location: str, revision: str | None
) -> Mapping[str, Any] | None:
    """A checkpoint's tower, or None if that is not the cache's."""
    family = _family(encoder, _open(location, None if os.path.isdir(location) else revision))
    if not _has_weights(encoder, family):
        return None
    if isinstance(family, SpecialFamily):
        spec = family.tower
        stored = family.checkpoint.checked_tensors(family.subfolder, spec.prefix, spec.shapes)
        return LazyWeights(stored)
    import torch

    from mm_assets.encoders.transformers.parts import tower_weights
    from mm_assets.encoders.transformers.skeleton import Skeleton

    dtype = getattr(torch, FLOAT_TYPES[encoder.details["weight_dtypes"][0]][0])
    weights = tower_weights(Skeleton(family.checkpoint).load(dtype, "cpu"), family.settings.cut)
    return {name: one for name, one in weights.items() if one.is_floating_point()}


def _shape_mismatches(encoder: Contract, config: Mapping[str, Any]) -> Iterator[str]:
    model_type = encoder.identity["family"]
    if config.get("model_type") != model_type:
        yield from _differing("model", {"type": model_type}, {"type": config.get("model_type")})
    elif special := _special(encoder):
        given = special.tower_of(config).identity
        yield from _differing("model: tower", encoder.identity["tower"], given)


def _config_mismatches(
    tokenizer: Contract, encoder: Contract, config: Mapping[str, Any]
) -> Iterator[str]:
    yield from _shape_mismatches(encoder, config)
    if config.get("model_type") != encoder.identity["family"]:
        return
    special = _special(encoder)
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
