"""What each model type needs beyond the generic recipe."""

from collections.abc import Callable
from dataclasses import dataclass, field

from . import templates, vocabularies
from .configs import merge


@dataclass(frozen=True)
class Recipe:
    config: dict = field(default_factory=dict)  # Laid over the shrunken default config.
    text: dict = field(default_factory=dict)  # The same, for `text_config`.
    vision: dict = field(default_factory=dict)  # The same, for `vision_config`.
    images: dict = field(default_factory=dict)  # Arguments of the image processor.
    processor: dict = field(default_factory=dict)  # Arguments of the processor.
    roles: dict = field(default_factory=dict)  # Tokens that the tokenizer knows by a name.
    tokens: tuple = ()  # Special tokens that the processor's source does not spell out.
    vocabulary: Callable = vocabularies.chatml
    template: str = templates.CHATML
    picture: str | None = None  # What the template writes. By default the processor's image token.
    like: str | None = None  # The model type whose processor classes this one uses.

    def but(self, **changes) -> "Recipe":
        return Recipe(**merge(vars(self), changes))


def _square(side: int) -> dict:
    return {"height": side, "width": side}


def _crop(side: int) -> dict:
    return {"size": {"shortest_edge": side}, "crop_size": _square(side)}


def _mrope(*section: int, **more) -> dict:
    return {"rope_parameters": {"rope_theta": 100.0, "mrope_section": list(section), **more}}


def _pins(side: int) -> dict:
    grids = [(1, 1), (1, 2), (2, 1), (2, 2), (1, 3), (3, 1)]
    return {"image_grid_pinpoints": [[side * rows, side * columns] for rows, columns in grids]}


_AREA = {"size": {"shortest_edge": 64 * 64, "longest_edge": 192 * 192}}
_QWEN = Recipe(
    text=_mrope(4, 2, 2),
    images=_AREA,
    tokens=("<|vision_start|>", "<|vision_end|>"),
    vocabulary=vocabularies.qwen,
    picture=templates.QWEN_PICTURE,
)
_QWEN3 = _QWEN.but(images={"patch_size": 16}, like="qwen3_vl")
_DEEPSTACK = _QWEN3.but(vision={"deepstack_visual_indexes": [0, 1]})
_IDEFICS3 = Recipe(
    vision={"patch_size": 16, "image_size": 64},
    images={"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}},
    processor={"image_seq_len": 4},
    tokens=tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    vocabulary=vocabularies.smollm,
    template=templates.SMOLVLM,
)
_LLAVA = Recipe(
    config={"image_seq_length": 16},
    images=_crop(56),
    processor={
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    },
    vocabulary=vocabularies.llama,
    template=templates.LLAVA,
    picture="<image>\n",
)
_GEMMA3 = Recipe(
    config={"mm_tokens_per_image": 4},
    text={"sliding_window": 32},
    vision={"vision_use_head": False},
    images={"size": _square(64)},
    processor={"image_seq_length": 4},
    roles={"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
    vocabulary=vocabularies.gemma,
    template=templates.GEMMA3,
)
_INTERNVL = Recipe(
    config={"image_seq_length": 4},
    images={"size": _square(56), "crop_to_patches": True, "max_patches": 4},
    processor={"image_seq_length": 4},
    roles={
        "start_image": "<img>",
        "end_image": "</img>",
        "context_image": "<IMG_CONTEXT>",
        "video": "<video>",
    },
    vocabulary=vocabularies.qwen,
    picture="<IMG_CONTEXT>\n",
)
_MISTRAL3 = Recipe(
    vision={"image_size": 168},
    images={"size": {"longest_edge": 168}, "patch_size": 14},
    processor={"patch_size": 14, "spatial_merge_size": 2},
    vocabulary=vocabularies.mistral,
    template=templates.MISTRAL3,
)

RECIPES = {
    "gemma3": _GEMMA3,
    "idefics3": _IDEFICS3,
    "internvl": _INTERNVL,
    "lfm2_vl": Recipe(
        text={"layer_types": ["conv", "full_attention", "conv"], "full_attn_idxs": [1]},
        vision={"vision_use_head": False},
        images={
            "tile_size": 64,
            "max_tiles": 4,
            "min_image_tokens": 4,
            "max_image_tokens": 16,
            "size": _square(64),
        },
        tokens=tuple(f"<|img_row_{r}_col_{c}|>" for r in range(1, 5) for c in range(1, 5)),
        vocabulary=vocabularies.lfm2,
        template=templates.LFM2,
    ),
    "llava": _LLAVA,
    "llava_onevision": Recipe(
        config=_pins(56),
        images={"size": _square(56), **_pins(56)},
        processor={"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
        vocabulary=vocabularies.qwen,
        template=templates.ONEVISION,
    ),
    "mistral3": _MISTRAL3,
    "qwen2_5_vl": _QWEN.but(
        vision={"fullatt_block_indexes": [1], "window_size": 56}, template=templates.QWEN2
    ),
    "qwen2_vl": _QWEN.but(vision={"hidden_size": 64}, template=templates.QWEN2),
    "qwen3_5": _QWEN3.but(text={"head_dim": 32, **_mrope(2, 1, 1)}),
    "qwen3_vl": _DEEPSTACK,
    "qwen3_vl_moe": _DEEPSTACK,
    "smolvlm": _IDEFICS3,
}
