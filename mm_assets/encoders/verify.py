"""Whether a trainer's tokenizer and model are the ones that a cache was made for."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from tokenizers import Tokenizer

from mm_assets.chat.preamble import peeled
from mm_assets.chat.vocabulary import Vocabulary, tokenizer_identity
from mm_assets.checkpoints.checkpoint import Checkpoint, open_checkpoint
from mm_assets.encoders import contracts
from mm_assets.encoders.family import Family
from mm_assets.encoders.forward.arguments import unwrapped, without_adapters
from mm_assets.encoders.forward.floor import require_transformers
from mm_assets.encoders.geometry import TOKEN_SETTINGS
from mm_assets.encoders.interface import UNIAR
from mm_assets.encoders.live_tower import LiveTower
from mm_assets.encoders.model import family_of
from mm_assets.encoders.qwen.tower_config import vision_config
from mm_assets.encoders.transformers.identity import tower_identity
from mm_assets.encoders.uniar import family as uniar
from mm_assets.errors import MMAssetsError, ModelError
from mm_assets.io.digests import Memo, digest_bytes
from mm_assets.settings.fields import Settings
from mm_assets.store.contract import Contract, differences

UNCOMPARED = "model: the tower cannot be compared"
_BY_SETTINGS = ("size", "min_pixels", "max_pixels", "do_image_splitting")
_OF_A_CALL = re.compile(r"\.(output_hidden_states|output_attentions|return_dict) is")
_OTHER_WEIGHTS = "model: the vision tower's weights are not the ones that made the cache's codes"


def mismatches(
    tokenizer_contract: Contract,
    encoder_contract: Contract,
    *,
    tokenizer: Any = None,
    model: Any = None,
    clips: bool = False,
) -> list[str]:
    """One sentence for each difference. Either argument is a live object, a folder or a Hub id.

    What a build's settings may decide (precision, formats, pixel bounds) is not compared. Nor is
    what only clips depend on, unless the cache has `clips`.
    """
    found: list[str] = []
    model_type = encoder_contract.identity["family"]
    require_transformers(model_type, f"Verifying a cache for {model_type}")
    if tokenizer is not None:
        found += _tokenizer_mismatches(tokenizer_contract, encoder_contract, tokenizer)
    if isinstance(model, str | os.PathLike):
        found += _checkpoint_mismatches(tokenizer_contract, encoder_contract, _open(model), clips)
    elif model is not None:
        live = unwrapped(model)
        found += _live_model_mismatches(tokenizer_contract, encoder_contract, live, clips)
    return found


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
        if "cut" not in encoder.identity:  # Its geometry read the files itself.
            actual = Vocabulary(checkpoint).identity()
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
    tokenizer: Contract, encoder: Contract, checkpoint: Checkpoint, clips: bool
) -> Iterator[str]:
    if problems := list(_config_mismatches(tokenizer, encoder, checkpoint.config, clips)):
        yield from problems
        return
    family = _family(encoder, checkpoint)
    if problems := _other_tower(encoder, family.tower_identity()):
        yield from problems
        return
    yield from _other_pixels("pixels", encoder.identity["pixels"], family.geometry.pixels)
    if clips and "refusal" in family.video():
        yield f"model: it takes no clips, since {family.video()['refusal']}"
    elif clips:
        both = (encoder.details["video"], family.video())
        yield from _other_pixels("video processor", *(one["processor"] for one in both))
    if not _has_weights(encoder, family):
        yield _OTHER_WEIGHTS


def _other_pixels(what: str, *identities: Mapping[str, Any]) -> Iterator[str]:
    cached, given = (
        {name: value for name, value in pixels.items() if name not in _BY_SETTINGS}
        for pixels in identities
    )
    return _differing(f"model: {what}", cached, given)


def _family(encoder: Contract, checkpoint: Checkpoint) -> Family:
    tower = encoder.details["tower"]
    # A checkpoint saved by a trainer has only the root's copy of the tower.
    has_copy = checkpoint.files.has(f"{tower}/config.json")
    chosen = {"tower": tower if has_copy else "root", "cut": encoder.identity.get("cut")}
    settings = Settings.model_validate({name: value for name, value in chosen.items() if value})
    return family_of(checkpoint, settings)


def _has_weights(encoder: Contract, family: Family) -> bool:
    weights = family.weigh_tower()
    # The same tower, saved again in another type.
    retyped = weights.dtypes != encoder.details["weight_dtypes"]
    return weights.sha256 == encoder.identity["weights"] or (
        retyped and weights.rounded_sha256 == encoder.details["weights_as_bfloat16"]
    )


def _live_model_mismatches(
    tokenizer: Contract, encoder: Contract, model: Any, clips: bool
) -> Iterator[str]:
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "config")):
        raise ModelError(
            f"A {type(model).__name__} cannot be checked as a model. Give a transformers model, "
            "a folder or a Hub id."
        )
    model = without_adapters(model)
    problems = list(_config_mismatches(tokenizer, encoder, model.config.to_dict(), clips))
    yield from problems or tower_mismatches(encoder, model)


def tower_mismatches(encoder: Contract, model: Any) -> Iterator[str]:
    """Of a loaded model without its wrappers."""
    config = model.config
    if problems := _other_type(encoder, config.model_type) or _other_tower(
        encoder, _live_identity(encoder, config)
    ):
        yield from problems
        return
    live = LiveTower(model, encoder)
    if live.adapted:
        yield f"model: the adapter on {live.adapted[0]} may change the vision tower"
    if (same := live.has_digest()) is None:
        yield from _through_checkpoints(encoder, model, live)
    elif not same and not _is_as_loaded(encoder, model, live):
        yield _OTHER_WEIGHTS


def _is_as_loaded(encoder: Contract, model: Any, live: LiveTower) -> bool:
    """A right tower lacks the digest once it has been in float16, or has had a part deleted."""
    with suppress(MMAssetsError):
        saved = _saved_weights(encoder, *_origin(model)) if model.name_or_path else None
        return saved is not None and live.weights.keys() <= saved.keys() and live.came_from(saved)
    return False


def _origin(model: Any) -> tuple[str, str | None]:
    return model.name_or_path, getattr(model.config, "_commit_hash", None)


def _through_checkpoints(encoder: Contract, model: Any, live: LiveTower) -> Iterator[str]:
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
    return family.tower_weights() if _has_weights(encoder, family) else None


def _live_identity(encoder: Contract, config: Any) -> dict[str, Any]:
    if config.model_type == UNIAR:
        return uniar.tower_identity(vision_config(config.to_dict()))
    return tower_identity(config, in_full="cut" not in encoder.identity)


def _other_type(encoder: Contract, model_type: Any) -> list[str]:
    return list(_differing("model", {"type": encoder.identity["family"]}, {"type": model_type}))


def _other_tower(encoder: Contract, identity: Mapping[str, Any]) -> list[str]:
    lines = _differing("model: tower", encoder.identity["tower"], identity)
    return [line for line in lines if not _OF_A_CALL.search(line)]


def _config_mismatches(
    tokenizer: Contract, encoder: Contract, config: Mapping[str, Any], clips: bool
) -> Iterator[str]:
    if other := _other_type(encoder, config.get("model_type")):
        yield from other
        return
    special = tokenizer.identity["special_tokens"]
    ids = {TOKEN_SETTINGS.get(name, ""): id_ for name, id_ in special.items()}
    if clips and (pad := json.loads(encoder.details["recipe"])["video"]["pad"]) not in ids.values():
        ids |= dict.fromkeys(("video_token_id", "video_token_index"), pad)
    for setting, id_ in ids.items():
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
