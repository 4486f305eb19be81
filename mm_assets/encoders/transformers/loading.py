"""A checkpoint's config and processor as transformers reads them, with none of its own code."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils import logging

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.files import TEXT_FILES
from mm_assets.errors import MMAssetsError, ModelError, SettingsError

_OPTIONS = {
    "min_pixels": "min_pixels",
    "max_pixels": "max_pixels",
    "image_splitting": "do_image_splitting",
}


def refusal(model: object, cause: str) -> ModelError:
    return ModelError(f"{model} cannot be cached: {cause}.")


@contextmanager
def attempting(model: object, action: str) -> Iterator[None]:
    """Keeps transformers quiet, and turns whatever a model's code raises into a refusal."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (MMAssetsError, MemoryError):
        raise
    except Exception as error:
        detail = shorten(str(error), 200).rstrip(".")
        raise refusal(model, f"{action} fails ({type(error).__name__}: {detail})") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def model_class(model_type: Any, model: object, config: Mapping[str, Any]) -> Any:
    """Refuses a type that transformers lacks, or whose forward cannot take features."""
    name = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(str(model_type))
    hint = "" if name else _conversion_hint(config)
    if name is None and "auto_map" in config:
        raise refusal(model, f"it needs its own code, which is never run{hint}")
    if name is None:
        raise refusal(
            model,
            f"its model_type {model_type!r} is no image-text model in transformers "
            f"{transformers.__version__}{hint}",
        )
    with attempting(model, f"importing {name}"):
        kind = getattr(transformers, name)
        arguments = inspect.signature(kind.forward).parameters
    if "decoder_input_ids" in arguments:
        raise refusal(model, f"{model_type} feeds its decoder apart from its prompt")
    if arguments.keys() & {"cross_attention_states", "image_attention_mask"}:
        raise refusal(model, f"{model_type} reads pictures by cross-attention, and not as tokens")
    if "mm_encoder_outputs" not in arguments:
        raise refusal(
            model, f"{model_type} takes no features in transformers {transformers.__version__}"
        )
    return kind


def load_whole(name: object, kind: Any, folder: Any, config: Any, dtype: Any, **more: Any) -> Any:
    """transformers fills what it cannot load with random numbers, and only warns."""
    more |= {"use_kernels": False, "ignore_mismatched_sizes": True, "output_loading_info": True}
    model, report = kind.from_pretrained(folder, config=config, dtype=dtype, **more)
    if bad := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        rest = f" and {len(bad) - 3} more" if len(bad) > 3 else ""
        raise ModelError(
            f"{name} has missing or misshapen weights: {', '.join(bad[:3])}{rest}. Use a "
            "complete checkpoint, as transformers saves it."
        )
    return model


def load_config(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The model's class, and its config."""
    kind = model_class(checkpoint.config.get("model_type"), checkpoint, checkpoint.config)
    with attempting(checkpoint, "reading config.json"):
        folder = checkpoint.files.path("config.json").parent
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # A config may name kernels on the Hub, which are code.
    config._attn_implementation = config._experts_implementation = None
    return kind, config


def load_processor(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Any:
    options = {_OPTIONS[name]: value for name, value in settings.items() if value is not None}
    with attempting(checkpoint, "loading its processor"):
        processor = transformers.AutoProcessor.from_pretrained(
            _text_folder(checkpoint), trust_remote_code=False, **options
        )
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise refusal(checkpoint, "it has no processor for both pictures and text")
    known = processor.image_processor.valid_kwargs.__annotations__
    for name, option in _OPTIONS.items():
        if option in options and option not in known:
            raise SettingsError(
                f"{name} = {options[option]!r} has no meaning for the processor of {checkpoint}. "
                "Leave the setting out."
            )
    return processor


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    with attempting(checkpoint, "loading its tokenizer"):
        folder = _text_folder(checkpoint)
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _text_folder(checkpoint: Checkpoint) -> Path:
    """Where its small files lie, fetched if they had to be."""
    paths = [checkpoint.files.path(name) for name in TEXT_FILES if checkpoint.files.has(name)]
    return paths[0].parent


def _conversion_hint(config: Mapping[str, Any]) -> str:
    def plain(name: Any) -> str:
        return re.sub(r"[^a-z0-9]", "", str(name).lower())

    names = [
        plain(name) for name in (config.get("model_type"), *(config.get("architectures") or ()))
    ]
    similar = [
        model_type
        for model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        if any(name.startswith(plain(model_type)) for name in names)
    ]
    if not similar:
        return ""
    native = max(similar, key=len)
    found = re.search(r"\[([\w.-]+/[\w.-]+)\]", transformers.CONFIG_MAPPING[native].__doc__ or "")
    example = f", such as {found[1]}" if found else ""
    return f"; use a checkpoint converted to transformers' own {native!r}{example}"
