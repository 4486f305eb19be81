"""A small, untrained checkpoint in UniAR's released format. Its codes mean nothing."""

import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save
from tokenizers import Tokenizer

from mm_assets.demo.vocabulary import SPECIAL_TOKENS, train_tokenizer
from mm_assets.encoders.qwen.tower_config import TOWER_PREFIX, Shapes
from mm_assets.encoders.uniar.family import tower_shapes

_TEXT_WIDTH = 32
_VISION: dict[str, Any] = {
    "model_type": "uniar_vision",
    "depth": 4,
    "deepstack_visual_indexes": [0, 1, 2],
    "hidden_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 64,
    "num_heads": 2,
    "num_position_embeddings": 256,
    "out_hidden_size": _TEXT_WIDTH,
    "in_channels": 3,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "use_bsq": True,
    "bsq_dim": 64,
    "bsq_hidden_dim": 64,
    "bsq_skip_final_layernorm": True,
}


def write_standin(folder: Path, *, vision: Mapping[str, Any] | None = None, seed: int = 0) -> Path:
    """Writes the checkpoint, the same bytes each time. `vision` overrides `vision_config`."""
    tower = {**_VISION, **(vision or {})}
    (folder / "bsq_encoder").mkdir(parents=True, exist_ok=True)
    tokenizer = train_tokenizer()
    # Like Qwen's, the embeddings have spare rows.
    vocab_size = (tokenizer.get_vocab_size() // 64 + 1) * 64

    alone = tower_shapes(tower)
    rooted = [(TOWER_PREFIX + name, shape) for name, shape in alone.items()]
    embeddings = ("model.language_model.embed_tokens.weight", (vocab_size, _TEXT_WIDTH))
    half = len(rooted) // 2
    shards: list[Shapes] = [
        dict([embeddings, *rooted[:half]]),
        dict(rooted[half:]),
        {"lm_head.weight": (vocab_size, _TEXT_WIDTH)},
    ]
    weight_map: dict[str, str] = {}
    for number, shapes in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_weights(folder / name, shapes, seed)
        weight_map |= dict.fromkeys(shapes, name)
    _write_weights(folder / "bsq_encoder/model.safetensors", alone, seed)
    total_size = sum(2 * math.prod(shape) for shapes in shards for shape in shapes.values())

    records = {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": _tokenizer_config(tokenizer),
        "preprocessor_config.json": _preprocessor_config(tower),
        "model.safetensors.index.json": {
            "metadata": {"total_size": total_size},
            "weight_map": weight_map,
        },
        "bsq_encoder/config.json": {
            "architectures": ["UniARVisionModel"],
            "dtype": "bfloat16",
            "mm_assets_stand_in": True,
            **tower,
        },
        "config.json": _config(tokenizer, tower, vocab_size),
    }
    for name, record in records.items():
        (folder / name).write_text(json.dumps(record, indent=2) + "\n")
    return folder


def _config(tokenizer: Tokenizer, tower: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    return {
        "architectures": ["UniARForConditionalGeneration"],
        "model_type": "uniar",
        "mm_assets_stand_in": True,
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "image_token_id": tokenizer.token_to_id("<|image_pad|>"),
        "video_token_id": tokenizer.token_to_id("<|video_pad|>"),
        "vision_start_token_id": tokenizer.token_to_id("<|vision_start|>"),
        "vision_end_token_id": tokenizer.token_to_id("<|vision_end|>"),
        "text_config": {
            "model_type": "qwen3_vl_text",
            "hidden_size": _TEXT_WIDTH,
            "num_hidden_layers": 0,
            "vocab_size": vocab_size,
        },
        "vision_config": tower,
    }


def _tokenizer_config(tokenizer: Tokenizer) -> dict[str, Any]:
    flags = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
    return {
        "tokenizer_class": "Qwen2Tokenizer",
        "processor_class": "Qwen3VLProcessor",
        "added_tokens_decoder": {
            str(token_id): {flag: getattr(token, flag) for flag in flags}
            for token_id, token in sorted(tokenizer.get_added_tokens_decoder().items())
        },
        "additional_special_tokens": list(SPECIAL_TOKENS[1:]),
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
        "clean_up_tokenization_spaces": False,
    }


def _preprocessor_config(tower: dict[str, Any]) -> dict[str, Any]:
    return {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "processor_class": "Qwen3VLProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "resample": 3,
        "size": {"shortest_edge": 64 * 64, "longest_edge": 4096 * 4096},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "patch_size": tower["patch_size"],
        "temporal_patch_size": tower["temporal_patch_size"],
        "merge_size": tower["spatial_merge_size"],
    }


def _write_weights(path: Path, shapes: Shapes, seed: int) -> None:
    weights = {
        name: _draw(name.removeprefix(TOWER_PREFIX), shape, seed).astype(bfloat16)
        for name, shape in shapes.items()
    }
    path.write_bytes(save(weights, {"format": "pt"}))


def _draw(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Weights that keep activations near unit size, so that the picture decides the bits."""
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    noise = (generator.random(shape, dtype=np.float32) - 0.5) * math.sqrt(12)
    if name.endswith(".bias"):
        return noise * 0.02
    if len(shape) == 1:
        return 1 + noise * 0.1
    if name == "pos_embed.weight":
        return noise * 0.3
    if name.startswith("bsq_") and "linear_fc2" in name:
        # GELU's outputs have a positive mean, which would otherwise pin some bits.
        noise -= noise.mean(axis=1, keepdims=True)
    into_residual = name.startswith("blocks.") and ("attn.proj" in name or "linear_fc2" in name)
    return noise * ((0.5 if into_residual else 1.0) / math.sqrt(math.prod(shape[1:])))
