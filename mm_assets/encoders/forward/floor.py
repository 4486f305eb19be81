"""The oldest transformers under which a model takes cached features and gives the pixels' result.

Until 5.27 some models took other tensors than their projector's, and some towers were corrected.
So a type is allowed earlier only if it has been tried there, by `make bench-floor`.
"""

from mm_assets.encoders.interface import UNIAR
from mm_assets.libraries import require_library

FROM_5_19 = (
    *("aya_vision", "gemma3", "gemma3n", "idefics3", "internvl", "llava"),
    *("llava_next", "llava_next_video", "llava_onevision", "mistral3", "qwen2_vl"),
    *("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "smolvlm"),
)


def require_transformers(model_type: str, feature: str) -> None:
    if model_type != UNIAR:
        require_library("transformers", "5.19" if model_type in FROM_5_19 else "5.27", feature)
