"""Builds a recipe's processor, with the special tokens that its source asks for, and config."""

import inspect
import re

import transformers
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from .configs import merge, set_ids, shrink
from .recipes import Recipe

_SPELT = re.compile(r"""["'](<[^\s"'<>{}()]+>|\[[A-Z_]+\])["']""")
_ASKED = re.compile(r"tokenizer\.(\w+)_token(?:_id)?\b")
_OPTIONAL = re.compile(r'attr\(tokenizer, "(\w+)_token"')
_COMMON = {"bos", "eos", "pad", "unk", "add_bos", "add_eos"}
_VOCAB_SIZES = {"vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input"}


def build_processor(model_type: str, recipe: Recipe, template: str | None):
    model_type = recipe.like or model_type
    kind = getattr(transformers, PROCESSOR_MAPPING_NAMES[model_type])
    backend, roles = recipe.vocabulary()
    source = inspect.getsource(inspect.getmodule(kind))
    asked = set(_ASKED.findall(source)) - set(_OPTIONAL.findall(source)) - _COMMON
    named = {role: f"<|{role}|>" for role in sorted(asked)} | recipe.roles
    named = {f"{role}_token": token for role, token in named.items()}
    tokens = [*roles.values(), *named.values(), *recipe.tokens, *_SPELT.findall(source)]
    backend.add_special_tokens(tokens)
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, extra_special_tokens=named, **roles, **recipe.tokenizer
    )
    parts = {"tokenizer": tokenizer}
    parts["image_processor"] = _class(IMAGE_PROCESSOR_MAPPING_NAMES[model_type])(**recipe.images)
    if "video_processor" in kind.get_attributes():
        videos = _class(VIDEO_PROCESSOR_MAPPING_NAMES[model_type])
        parts["video_processor"] = videos(**recipe.videos)
    if "feature_extractor" in kind.get_attributes():
        audio = FEATURE_EXTRACTOR_MAPPING_NAMES.get(model_type, "ParakeetFeatureExtractor")
        parts["feature_extractor"] = getattr(transformers, audio)()
    processor = kind(**parts, **recipe.processor)
    picture = recipe.picture or str(processor.image_token)
    image, video = (str(getattr(processor, f"{n}_token", "")) for n in ("image", "video"))
    clip = picture.replace(image, video) if recipe.clip is None else recipe.clip
    own = recipe.template.replace("PICTURE", picture)
    processor.chat_template = (template or own).replace("CLIP", clip if video else "")
    return processor


def build_config(model_type: str, recipe: Recipe, processor):
    optional = {name: {} for name in recipe.optional}
    default = transformers.AutoConfig.for_model(model_type, **optional)
    parts = {"text_config": recipe.text, "vision_config": recipe.vision}
    fields = merge(shrink(default.to_dict()), {name: part for name, part in parts.items() if part})
    fields = merge(fields, recipe.config)
    set_ids(fields, lambda role: _token_id(processor, role))
    for part in (fields, fields.get("text_config", {})):
        # As in released checkpoints, there are more embeddings than tokens.
        part.update(dict.fromkeys(part.keys() & _VOCAB_SIZES, len(processor.tokenizer) + 7))
    return type(default).from_dict(merge(fields, recipe.ids(processor.tokenizer.get_vocab())))


def _token_id(processor, role: str) -> int | None:
    """The id of a role such as `image_token`, which gets a new token if nothing names it."""
    tokenizer = processor.tokenizer
    token = getattr(tokenizer, role, None) or getattr(processor, role, None)
    if token is None and role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES:
        return None
    token = str(token or f"<|{role.removesuffix('_token')}|>")
    if token not in tokenizer.get_added_vocab():
        tokenizer.add_tokens([token], special_tokens=True)
    return tokenizer.convert_tokens_to_ids(token)


def _class(backends: dict) -> type:
    return getattr(transformers, backends.get("torchvision") or backends["pil"])
