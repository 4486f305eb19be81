"""The special cases, by the `model_type` in config.json. Any other takes the general path."""

from typing import Any

from mm_assets.encoders.family import Family
from mm_assets.encoders.idefics3.family import Idefics3
from mm_assets.encoders.qwen.qwen3_vl import Qwen3VL
from mm_assets.encoders.special import SpecialFamily
from mm_assets.encoders.transformers.family import AnyModel
from mm_assets.encoders.uniar.family import UniAR

SPECIAL: dict[str, type[SpecialFamily]] = {
    "idefics3": Idefics3,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "uniar": UniAR,
}


def family_class(model_type: Any, cut: str = "projector") -> type[Family]:
    special = SPECIAL.get(str(model_type))
    return special if special and (cut != "tower" or not special.in_transformers) else AnyModel
