"""The families, by the `model_type` in a checkpoint's config.json."""

from typing import Any

from mm_assets.encoders.family import Family
from mm_assets.encoders.idefics3.family import Idefics3
from mm_assets.encoders.qwen.qwen3_vl import Qwen3VL
from mm_assets.encoders.uniar.family import UniAR
from mm_assets.errors import ModelError

FAMILIES: dict[str, type[Family]] = {"idefics3": Idefics3, "qwen3_vl": Qwen3VL, "uniar": UniAR}


def family_class(model_type: Any, model: object) -> type[Family]:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ModelError(
            f"{model} has model_type {model_type!r}, which is not supported. The known types "
            f"are {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[model_type]
