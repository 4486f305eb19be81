"""Builds a model type's processor, with the special tokens that its source asks for."""

import inspect
import re

import transformers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from .recipes import Recipe

_SPELT = re.compile(r"""["'](<[^\s"'<>{}()]+>|\[[A-Z_]+\])["']""")


def build_processor(model_type: str, recipe: Recipe, template: str | None):
    model_type = recipe.like or model_type
    kind = getattr(transformers, PROCESSOR_MAPPING_NAMES[model_type])
    backend, roles = recipe.vocabulary()
    named = {f"{role}_token": token for role, token in recipe.roles.items()}
    spelt = _SPELT.findall(inspect.getsource(inspect.getmodule(kind)))
    backend.add_special_tokens([*roles.values(), *named.values(), *recipe.tokens, *spelt])
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, extra_special_tokens=named, **roles
    )
    parts = {"tokenizer": tokenizer}
    parts["image_processor"] = _class(IMAGE_PROCESSOR_MAPPING_NAMES[model_type])(**recipe.images)
    if "video_processor" in kind.get_attributes():
        parts["video_processor"] = _class(VIDEO_PROCESSOR_MAPPING_NAMES[model_type])()
    processor = kind(**parts, **recipe.processor)
    picture = recipe.picture or str(processor.image_token)
    processor.chat_template = template or recipe.template.replace("PICTURE", picture)
    return processor


def token_id(processor, role: str) -> int | None:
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
