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
    videos: dict = field(default_factory=dict)  # Arguments of the video processor.
    processor: dict = field(default_factory=dict)  # Arguments of the processor.
    tokenizer: dict = field(default_factory=dict)  # Arguments of the tokenizer.
    roles: dict = field(default_factory=dict)  # Tokens that the tokenizer knows by a name.
    tokens: tuple = ()  # Special tokens that the processor's source does not spell out.
    ids: Callable = lambda vocab: {}  # Fields of the config that follow from the vocabulary.
    optional: tuple = ()  # Parts that the default config leaves out.
    vocabulary: Callable = vocabularies.chatml
    template: str = templates.CHATML
    picture: str | None = None  # What the template writes. By default the processor's image token.
    clip: str | None = None  # The same. By default as a picture, with the video token.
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


# fmt: off
_AREA = {"size": {"shortest_edge": 64 * 64, "longest_edge": 192 * 192}}
_QWEN = Recipe(
    text=_mrope(4, 2, 2), images=_AREA, videos=_AREA, tokens=("<|vision_start|>", "<|vision_end|>"),
    vocabulary=vocabularies.qwen, picture=templates.QWEN_PICTURE,
)
_QWEN3 = _QWEN.but(images={"patch_size": 16}, like="qwen3_vl")
_IDEFICS3 = Recipe(
    vision={"patch_size": 16, "image_size": 64},
    images={"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}},
    processor={"image_seq_len": 4},
    tokens=tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    vocabulary=vocabularies.smollm, template=templates.SMOLVLM,
)
_LLAVA = Recipe(
    config={"image_seq_length": 16}, images=_crop(56), videos=_crop(56),
    processor={"patch_size": 14, "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default"},
    vocabulary=vocabularies.llama, template=templates.LLAVA, picture="<image>\n",
)
_GEMMA3 = Recipe(
    config={"mm_tokens_per_image": 4}, text={"sliding_window": 32},
    vision={"vision_use_head": False}, images={"size": _square(64)},
    processor={"image_seq_length": 4},
    roles={"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
    vocabulary=vocabularies.gemma, template=templates.GEMMA3,
)
_INTERNVL = Recipe(
    config={"image_seq_length": 4},
    images={"size": _square(56), "crop_to_patches": True, "max_patches": 4},
    videos={"size": _square(56)}, processor={"image_seq_length": 4},
    roles={"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>",
        "video": "<video>"},
    vocabulary=vocabularies.qwen, picture="<IMG_CONTEXT>\n",
)
_MISTRAL3 = Recipe(
    vision={"image_size": 168}, images={"size": {"longest_edge": 168}, "patch_size": 14},
    processor={"patch_size": 14, "spatial_merge_size": 2}, vocabulary=vocabularies.mistral,
    template=templates.MISTRAL3,
)
_QWEN3_5 = _QWEN3.but(text={"head_dim": 32, **_mrope(2, 1, 1)})
_NATIVE = Recipe(images=_AREA, videos=_AREA)
_MROPE = _NATIVE.but(text=_mrope(4, 2, 2))
_GLM = _MROPE.but(
    picture="<|begin_of_image|><|image|><|end_of_image|>",
    clip="<|begin_of_video|><|video|><|end_of_video|>",
    roles={"image_start": "<|begin_of_image|>", "image_end": "<|end_of_image|>",
        "video_start": "<|begin_of_video|>", "video_end": "<|end_of_video|>"},
)
_NEXT = _LLAVA.but(config=_pins(56), images=_pins(56))
_GEMMA4 = Recipe(
    optional=("vision_config",), text={"global_head_dim": 32}, images={"max_soft_tokens": 70},
    roles={"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"},
    vocabulary=vocabularies.gemma, template=templates.GEMMA3, like="gemma4",
)
_MINICPM = Recipe(
    config={"insert_layer_id": 1}, text={"head_dim": 32, **_mrope(2, 1, 1)},
    vision={"insert_layer_id": 1},
    images={"patch_size": 16, "scale_resolution": 128, "max_slice_nums": 4},
    videos={"patch_size": 16, "scale_resolution": 128, "max_slice_nums": 4},
)
_DEEPSEEK = Recipe(images={"size": _square(64)}, processor={"num_image_tokens": 16})
_MOLMO = Recipe(
    config={"adapter_config": {"vision_feature_layer": [2, 1]}}, vision={"image_size": [112, 112]},
    images={"size": _square(112), "max_crops": 4, "overlap_margins": [2, 2]},
    ids=lambda vocab: {"image_token_id": vocab["<im_patch>"],
        "image_patch_id": vocab["<im_patch>"]},
)
_MUSE = Recipe(
    config={"out_hidden_size": 128}, images={"max_image_tokens": 36},
    videos={"return_metadata": True},
)
_LATENT = {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16}
_OCR = Recipe(
    text={"mlp_layer_types": ["dense", "sparse", "sparse"], "num_experts_per_tok": 2},
    vision={"sam_config": {"image_size": 256}},
    images={"size": _square(256), "tile_size": 128, "max_patches": 4},
)
_OMNI = _QWEN.but(
    roles={"image": "<|image_pad|>", "vision_bos": "<|vision_start|>",
        "vision_eos": "<|vision_end|>"},
    config={"audio_config": {"output_dim": 64}, "vision_start_token_id": None},
)

RECIPES = {
    "apertus1p5": Recipe(
        config={"audio_config": {"num_filters": 2, "codebook_dim": 32}},
        vision={"spatial_scale_factor": 16, "channel_multiplier": [1] * 5},
        images={"size": {"min_pixels": 64 * 64, "max_pixels": 96 * 96}},
        ids=lambda vocab: {"image_token_offset": len(vocab), "audio_token_offset": len(vocab) + 64,
            "text_config": {"vocab_size": len(vocab) + 128}},
    ),
    "aria": Recipe(
        config={"projector_patch_to_query_dict": {196: 8}},
        vision={"image_size": 980, "patch_size": 70}, processor={"size_conversion": {980: 8}},
    ),
    "aya_vision": Recipe(
        text={"logit_scale": 1.0}, images={"size": _square(56), "max_patches": 4},
        processor={"img_size": 56}, ids=lambda vocab: {"image_token_index": vocab["<|IMG_PATCH|>"]},
    ),
    "cohere2_vision": Recipe(images={"size": _square(64), "max_patches": 4, "patch_size": 2}),
    "cohere_compass": _NATIVE.but(
        text={"rope_parameters": {"full_attention": {
            "rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}},
        images={"patch_size": 16}, roles={"image": "<|IMAGE_PAD|>", "video": "<|VIDEO_PAD|>"},
    ),
    "cosmos3_edge": _MROPE.but(
        tokenizer={"return_mm_token_type_ids": True}, videos={"return_metadata": True},
    ),
    "cosmos3_omni": _QWEN3,
    # Its learnt queries fix the sizes of pictures.
    "deepseek_ocr2": _OCR.but(
        vision={"sam_config": {"image_size": 1024}},
        images={"size": _square(1024), "tile_size": 768},
    ),
    "deepseek_vl": _DEEPSEEK,
    "deepseek_vl_hybrid": _DEEPSEEK.but(
        config={"high_res_vision_config": {"image_size": 256}},
        images={"high_res_size": _square(256)},
    ),
    "dots3_note": _NATIVE.but(
        config={"audio_config": {"adapter_input_size": 32}},
        text={"num_key_value_heads": 4, "per_layer_config": {}}, vision={"adapter_in_dim": 32},
        images={"temporal_patch_size": 1}, videos={"temporal_patch_size": 1, "patch_size": 14},
    ),
    "emu3": Recipe(
        roles={"image": "<image>"}, ids=lambda vocab: {"vocabulary_map": vocab},
        config={"vq_config": {"channel_multiplier": [1, 1, 1, 1], "latent_channels": 4,
            "embed_dim": 4}},
        images={"min_pixels": 32 * 32, "max_pixels": 64 * 64},
        tokens=("<|extra_200|>", *(f"<|visual token {code:06}|>" for code in range(64))),
    ),
    "ernie4_5_vl_moe": _NATIVE.but(
        text={"moe_intermediate_size": [48, 32], **_mrope(3, 3, 2)},
        videos={"draw_on_frames": False},
    ),
    "exaone4_5": _NATIVE,
    "fast_vlm": _LLAVA.but(
        vision={"hidden_size": 64, "model_args": {"layers": [1] * 5,
            "embed_dims": [16, 16, 16, 32, 32]}},
        images=_crop(256),
        processor={"patch_size": 64, "num_additional_image_tokens": 0,
            "vision_feature_select_strategy": "full"},
        like="llava",
    ),
    "gemma3": _GEMMA3,
    # timm fixes the tower's width.
    "gemma3n": _GEMMA4.but(
        optional=(), like=None, processor={"image_seq_length": 16},
        config={"vision_soft_tokens_per_image": 16, "audio_config": {"conf_num_hidden_layers": 1,
            "sscp_conv_channel_size": [8, 8]}},
        text={"intermediate_size": 48, "num_kv_shared_layers": 0},
        vision={"hidden_size": 2048, "model_args": {"channel_multiplier": 0.01,
            "msfa_output_resolution": 4}},
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4.but(vision={"output_proj_dims": 32}, like=None),
    "glm46v": _GLM,
    "glm4v": _GLM,
    "glm4v_moe": _GLM.but(text=_mrope(2, 1, 1), like="glm4v"),
    "glm5_next": _GLM.but(
        text={"num_key_value_heads": 4, "rope_parameters": None},
        images={"min_image_tokens": 4, "max_image_tokens": 36},
    ),
    "glm_ocr": _GLM.but(like="glm46v"),
    "glmga": _GLM.but(like="glm46v"),
    "granite4_vision": _NEXT.but(
        config={"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0], [-2, 1]],
            "spatial_target_layers": [0, 1, 2, 2]},
        vision={"patch_size": 14, "image_size": 56, "hidden_size": 64},
        processor={"downsample_rate": "1/2"},
    ),
    "granite_docling": Recipe(
        text=dict.fromkeys(("embedding_multiplier", "logits_scaling", "residual_multiplier"), 1.0),
        vision={"scale_factor": 2}, images={"size": _square(64), "max_patches": 4},
        processor={"image_seq_len": 4},
    ),
    "hunyuan_vl": _NATIVE.but(
        text={"head_dim": 16, **_mrope(2, 2, 2, 2, rope_type="default")},
        vision={"max_image_size": 256}, picture="<|image_start|><|image|><|image_end|>",
    ),
    "hy_v4_vl": _NATIVE.but(text=_mrope(2, 1, 1), vision={"max_image_size": 256}),
    "hyperclovax_vision_v2": _NATIVE,
    "idefics2": Recipe(
        config={"perceiver_config": {"hidden_size": 64, "resampler_n_latents": 4,
            "resampler_n_heads": 2}},
        images={"size": {"longest_edge": 128, "shortest_edge": 64}}, processor={"image_seq_len": 4},
    ),
    "idefics3": _IDEFICS3,
    "inkling2": Recipe(),
    "inkling2_loop": Recipe(
        text={"loop_layer_index_start": 1, "loop_layer_index_end": 2,
            "n_layers_per_attn_res_block": 1},
    ),
    "internvl": _INTERNVL,
    "janus": _DEEPSEEK.but(vision={"projection_dim": 64, "num_image_tokens": 16}),
    "kimi_k25": Recipe(text=_LATENT, images={"max_patches": 144}),
    "lfm2_vl": Recipe(
        text={"layer_types": ["conv", "full_attention", "conv"], "full_attn_idxs": [1]},
        vision={"vision_use_head": False},
        images={"tile_size": 64, "max_tiles": 4, "min_image_tokens": 4, "max_image_tokens": 16,
            "size": _square(64)},
        tokens=tuple(f"<|img_row_{r}_col_{c}|>" for r in range(1, 5) for c in range(1, 5)),
        vocabulary=vocabularies.lfm2, template=templates.LFM2,
    ),
    "lfm3_vl": _QWEN3.but(like=None),
    "lighton_ocr": Recipe(vision=_MISTRAL3.vision, images=_MISTRAL3.images),
    # Normalised pixels would come as bfloat16, which a float32 model rejects.
    "llama4": Recipe(
        text={"moe_layers": [0, 2]},
        vision={"intermediate_size": 128, "projector_input_dim": 48, "projector_output_dim": 48,
            "vision_output_dim": 48},
        images={"size": _square(56), "max_patches": 4, "do_normalize": False},
        ids=lambda vocab: {"image_token_index": vocab["<|patch|>"]},
    ),
    "llava": _LLAVA,
    "llava_next": _NEXT,
    "llava_next_video": _NEXT,
    "llava_onevision": Recipe(
        config=_pins(56), images={"size": _square(56), **_pins(56)}, videos={"size": _square(56)},
        processor={"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
        vocabulary=vocabularies.qwen, template=templates.ONEVISION,
    ),
    "llava_onevision1_5": _NATIVE.but(
        images={"temporal_patch_size": 1}, videos={"temporal_patch_size": 1},
    ),
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "minimax_m3_vl": _NATIVE.but(config={"merged_hidden_size": 256}),
    "mistral3": _MISTRAL3,
    "mistral_large4": _MISTRAL3.but(text={"kv_source_layers": [0, 1, 2], "num_key_value_heads": 4}),
    "mllama": Recipe(
        text={"cross_attention_layers": [1]},
        vision={"num_global_layers": 1, "intermediate_layers_indices": [0],
            "vision_output_dim": 64},
        images={"size": _square(56)},
    ),
    "molmo2": _MOLMO.but(text={"rope_scaling_layers": None}),
    "molmo3": _MOLMO.but(
        config={"subpatch_hidden_size": 16, "point_query_dims": [16, 16, 16],
            "patch_position_embedding_size": 16},
        roles={"image_patch": "<im_patch>"},
        ids=lambda vocab: {"image_patch_id": vocab["<im_patch>"],
            "image_low_res_id": vocab["<|image_low_res|>"]},
    ),
    "muse_glimmer": _MUSE,
    "muse_spark": _MUSE.but(config={"audio_config": {"hidden_sizes": [16, 16, 16]}}),
    "nemotron_h_omni": Recipe(
        text={"mamba_num_heads": 8, "ssm_state_size": 8, "n_groups": 1},
        vision={"max_img_size": 256}, images={"min_num_patches": 16, "max_num_patches": 144},
        videos={"norm_mean": [0.5] * 3, "norm_std": [0.5] * 3},
    ),
    "ovis2": Recipe(
        config={"hidden_size": 64}, images={"size": _square(56)},
        processor={"image_seq_length": 16}, tokens=("<IMG_START>", "<IMG_GRID>"),
        ids=lambda vocab: {"image_token_id": vocab["<IMG_ATOM>"],
            "visual_indicator_token_ids": [
                vocab[f"<IMG_{name}>"] for name in ("START", "GRID", "COL", "ROW", "END")]},
    ),
    "ovis2_5": _NATIVE,
    "paddleocr_vl": _MROPE,
    # Its processor refuses a conversation without a picture.
    "paligemma": Recipe(
        config={"projection_dim": 64}, images={"size": _square(56), "image_seq_length": 16},
    ),
    # One tile, as the processor cannot stack pictures with different counts of tiles.
    "perception_lm": Recipe(
        config={"projector_pooling_ratio": 2},
        vision={"architecture": "vit_pe_core_large_patch14_336", "model_args": {"embed_dim": 32,
            "depth": 2, "num_heads": 2, "img_size": [56, 56], "ref_feat_shape": [4, 4],
            "global_pool": "", "use_post_transformer_norm": False}},
        images={"tile_size": 56, "max_num_tiles": 1}, processor={"patch_size": 14},
        videos={"size": _square(56)},
    ),
    # Its processor needs a picture too, and leaves the pads to the template.
    "pp_chart2table": Recipe(
        images={"size": _square(256)}, vision={"image_size": 256}, picture="<imgpad>" * 16,
        roles={"image": "<imgpad>"},
    ),
    "qianfan_ocr": _INTERNVL.but(picture="<image>"),
    "qwen2_5_omni_thinker": _OMNI.but(like="qwen2_5_omni"),
    "qwen2_5_vl": _QWEN.but(vision={"window_size": 56}, template=templates.QWEN2),
    "qwen2_vl": _QWEN.but(vision={"hidden_size": 64}, template=templates.QWEN2),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_omni_moe_thinker": _OMNI.but(
        images={"patch_size": 16}, videos={"patch_size": 16}, like="qwen3_omni_moe",
    ),
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "qwen4": _QWEN3,
    "qwen4_exp": _QWEN3.but(
        text={"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16,
            "indexer_budget": 2048, "indexer_compress_ratio": 4},
    ),
    "qwen4_moe": _QWEN3,
    # As released, its own template writes no clip, and its processor swaps in one that does.
    "smolvlm": _IDEFICS3.but(
        videos={"max_image_size": {"longest_edge": 64}, "video_sampling": {
            "fps": 1, "max_frames": 8, "video_size": {"longest_edge": 64}}},
        clip="",
    ),
    "step3p7": Recipe(
        text={"sliding_window": 512}, vision={"image_size": 168},
        images={"size": _square(168), "patch_size": 112},
    ),
    "unlimited_ocr": _OCR,
    "video_llama_3": _NATIVE.but(
        images={"patch_size": 16, "merge_size": 2}, videos={"patch_size": 16},
    ),
    "video_llava": _LLAVA,
    "vipllava": _LLAVA.but(config={"vision_feature_layer": [-2, 1]}),
}
# fmt: on
