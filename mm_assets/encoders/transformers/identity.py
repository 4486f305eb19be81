"""What decides a model's features and ids, spelled the same however its files were saved.

Values that equal transformers' defaults are left out, so that a new option changes no fingerprint.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mm_assets.store.upgrade.contracts import tower_in_full

_NOT_THE_TOWER = re.compile(
    r"^_|text_config|audio|_token_(id|index)s?$|^(architectures|dtype|transformers_version|use_cache"
    r"|vocab_size|tie_word_embeddings|id2label|label2id|initializer_range|\w*dropout\w*)$"
)
_NOT_THE_PIXELS = re.compile(r"^_|processor_class|auto_map|chat_template|video|audio|tokenizer")
_NOT_THE_FRAMES = re.compile(
    r"^_|processor_class|auto_map|sampl(e_frames|ing)$|^(fps|(min|max|num|max_num)_frames)$"
)


def tower_identity(config: Any, in_full: bool) -> dict[str, Any]:
    """`in_full` is for a contract that has no `cut`."""

    def changed(part: Any, usual: Any) -> dict[str, Any]:
        # transformers 5.19 follows this option, but its config has no default for it.
        head = {"vision_use_head": True} if part.model_type.startswith("siglip") else {}
        found = _beyond(part.to_dict(), head | usual.to_dict(), _NOT_THE_TOWER)
        for name in part.sub_configs:
            inner = getattr(part, name, None)
            if inner is not None and not _NOT_THE_TOWER.search(name):
                default = getattr(usual, name, None)
                default = default if type(default) is type(inner) else type(inner)()
                found[name] = {"model_type": inner.model_type, **changed(inner, default)}
        return found

    found = changed(config, type(config)())
    if in_full:
        return tower_in_full(config.model_type, found, config.get_text_config().hidden_size)
    return found


def pixel_identity(processor: Any) -> dict[str, Any]:
    images = processor.image_processor
    own = {name: value for name, value in processor.to_dict().items() if name != "image_processor"}
    given, usual = images.to_dict(), type(images)().to_dict()
    # An option whose default is None is not in the defaults' dictionary.
    usual = dict.fromkeys(images.valid_kwargs.__annotations__) | usual
    return {
        "class": type(images).__name__,
        **_beyond(given, usual, _NOT_THE_PIXELS),
        "processor": _beyond(own, dict.fromkeys(own), _NOT_THE_PIXELS),
    }


def video_identity(processor: Any) -> dict[str, Any]:
    """What decides a clip's pixels once its frames are chosen."""
    videos = processor.video_processor
    own = {n: v for n, v in processor.to_dict().items() if "video" in n and n != "video_processor"}
    given, kind = videos.to_dict(), type(videos)
    known = (
        name for name in given if hasattr(kind, name) or name in kind.valid_kwargs.__annotations__
    )
    usual = {name: getattr(kind, name, None) for name in known}
    with suppress(ValueError):  # One wants a font, which only a checkpoint has.
        usual |= kind().to_dict()
    return {
        "class": kind.__name__,
        **_beyond(given, usual, _NOT_THE_FRAMES),
        "processor": _beyond(own, dict.fromkeys(own), _NOT_THE_FRAMES),
    }


def _beyond(given: Mapping[str, Any], usual: Mapping[str, Any], skip: re.Pattern) -> dict[str, Any]:
    given, usual = (json.loads(json.dumps(values, default=str)) for values in (given, usual))
    return {
        name: value
        for name, value in given.items()
        if name in usual and value != usual[name] and not skip.search(name)
    }
