"""Full-size towers, as transformers runs them and as a build does, from a picture's file on."""

import copy
import io
import json
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from mm_assets.conversation import Request
from mm_assets.encoders.interface import CODES, Grid
from mm_assets.encoders.qwen.tower.forward import Qwen3VLEncoder
from mm_assets.encoders.qwen.tower_config import TowerConfig
from mm_assets.encoders.running.batching import encode_images
from mm_assets.encoders.running.devices import working_precision
from mm_assets.encoders.transformers.encoder import AnyEncoder
from mm_assets.encoders.transformers.processing import Processing
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.threads import core_count

_HALF = (0.5, 0.5, 0.5)
_QWEN = {"num_heads": 16, "out_hidden_size": 2048}
QWEN2_5 = _QWEN | {
    "depth": 32,
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
"""The tower of Qwen2.5-VL-3B."""
QWEN3 = _QWEN | {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}
"""The blocks of Qwen3-VL-8B's tower."""


@dataclass
class Tower:
    name: str
    model: torch.nn.Module
    """transformers' own, in the type that the device computes in."""
    forward: Callable[[list[Image.Image]], torch.Tensor]
    encoder: Any
    plan: Callable[[int, int], tuple[Grid, int]]
    """A size's grid and positions."""
    flops: Callable[[Grid], float]
    """Of the blocks' matrix products."""
    sizes: Sequence[tuple[int, int]]
    device: str

    @torch.inference_mode()
    def stock(self, files: Sequence[bytes]) -> torch.Tensor:
        some = [Image.open(io.BytesIO(data)).convert("RGB") for data in files]
        batches = (some[start : start + 4] for start in range(0, len(some), 4))
        return torch.cat([self.forward(batch).cpu() for batch in batches])

    def ours(self, files: Sequence[bytes]) -> torch.Tensor:
        jobs = [self._job(number, data) for number, data in enumerate(files)]
        options = {"max_patches": None, "threads": core_count(), "precision": "bfloat16"}
        found = dict(encode_images(self.encoder, jobs, device=self.device, **options))
        rows = np.concatenate([found[bytes.fromhex(job.request.key)][CODES] for job in jobs])
        return torch.from_numpy(rows).view(torch.bfloat16)

    def planned(self, data: bytes) -> tuple[Grid, int]:
        return self.plan(*Image.open(io.BytesIO(data)).size)

    def _job(self, number: int, data: bytes) -> Any:
        """Not a `MediaJob`, whose module needs libraries that a bare GPU machine lacks."""
        return SimpleNamespace(
            request=Request("image", str(number), {"steps": ()}, *self.planned(data)),
            load=lambda: nullcontext(decode_image(data, "visual")),
            place=f"picture {number}",
        )

    def files(self, count: int) -> list[bytes]:
        return [jpeg(self.sizes[number % len(self.sizes)], number) for number in range(count)]


def jpeg(size: tuple[int, int], seed: int) -> bytes:
    """Of smooth noise."""
    small = np.random.default_rng(seed).integers(256, size=(24, 24, 3), dtype=np.uint8)
    Image.fromarray(small).resize(size).save(saved := io.BytesIO(), "JPEG", quality=90)
    return saved.getvalue()


def verdict(ours: torch.Tensor, stock: torch.Tensor, truth: torch.Tensor) -> tuple[bool, str]:
    """Whether our features are about as near to those in float32 as stock's are."""
    errors = [float((one - truth).norm() / truth.norm()) for one in (ours, stock)]
    right = errors[0] <= 2 * errors[1] + 0.005
    words = "Off float32 by {:.2%}, and stock by {:.2%}".format(*errors)
    return right, f"{words}: {'right' if right else 'WRONG'}."


def working_type(device: str) -> torch.dtype:
    return getattr(torch, working_precision(device, "bfloat16"))


def _block_flops(depth: int, width: int, inner: int, grid: Grid) -> float:
    patches = grid[1] * grid[2]
    return 2.0 * grid[0] * patches * depth * width * (4 * width + 2 * inner + 2 * patches)


def qwen_flops(config: Any, grid: Grid) -> float:
    """Qwen2.5-VL's blocks have a third dense layer, and most attend within windows."""
    width, inner, patches = config.hidden_size, config.intermediate_size, grid[1] * grid[2]
    if not hasattr(config, "window_size"):
        return _block_flops(config.depth, width, inner, grid)
    side, full = config.window_size // config.patch_size, len(config.fullatt_block_indexes)
    in_windows = math.prod(n // side * side**2 + (n % side) ** 2 for n in grid[1:])
    pairs = full * patches**2 + (config.depth - full) * in_windows
    return 2.0 * width * (patches * config.depth * (4 * width + 3 * inner) + 2 * pairs)


def _tokenizer(*special: str) -> Any:
    words = Tokenizer(WordLevel({"?": 0}, unk_token="?"))
    words.add_special_tokens(list(special))
    return transformers.TokenizersBackend(tokenizer_object=words)


def qwen2_5(device: str, small: bool = False) -> Tower:
    """Which takes the general path."""
    text = {"hidden_size": 2048, "num_attention_heads": 16, "num_hidden_layers": 0, "vocab_size": 8}
    text |= {"bos_token_id": None, "eos_token_id": None}
    vision = QWEN2_5 | ({"depth": 2, "fullatt_block_indexes": [1]} if small else {})
    config = transformers.Qwen2_5_VLConfig(vision_config=vision, text_config=text)
    with torch.device(device):
        kind = transformers.Qwen2_5_VLForConditionalGeneration
        model = kind._from_config(config, dtype=working_type(device)).eval()
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()

    def forward(pictures: list[Image.Image]) -> torch.Tensor:
        inputs = images(pictures, return_tensors="pt").to(device)
        return torch.cat(model.get_image_features(**inputs, return_dict=True).pooler_output)

    tokenizer = _tokenizer("<|image_pad|>", "<|video_pad|>")
    whole = transformers.Qwen2_5_VLProcessor(images, tokenizer, videos)
    processing = Processing("Qwen2.5-VL", whole, config)
    return Tower(
        "Qwen2.5-VL",
        model,
        forward,
        AnyEncoder(copy.deepcopy(model), processing, None, working_type(device), device),
        lambda w, h: ((1, h // 14, w // 14), w * h // 28**2),
        partial(qwen_flops, config.vision_config),
        [(28 * (14 + n % 9), 28 * (13 + n % 7)) for n in range(63)],
        device,
    )


def qwen(device: str, small: bool = False) -> Tower:
    shallow = {"depth": 1, "deepstack_visual_indexes": [0]} if small else {}
    config = transformers.Qwen3VLVisionConfig(attn_implementation="sdpa", **shallow)
    with torch.device(device):
        model = transformers.Qwen3VLVisionModel._from_config(
            config, dtype=working_type(device)
        ).eval()
    processor = transformers.Qwen2VLImageProcessor(
        patch_size=16, do_resize=False, image_mean=_HALF, image_std=_HALF
    )

    def forward(pictures: list[Image.Image]) -> torch.Tensor:
        inputs = processor(pictures, return_tensors="pt").to(device)
        return model(inputs.pixel_values.to(model.dtype), inputs.image_grid_thw).pooler_output

    encoder = Qwen3VLEncoder(
        TowerConfig.from_vision_config(json.loads(config.to_json_string(use_diff=False))),
        {name: weight.cpu() for name, weight in model.state_dict().items()},
        {"mean": _HALF, "std": _HALF, "rescale": 1 / 255},
        device,
        working_precision(device, "bfloat16"),
    )
    return Tower(
        "Qwen3-VL",
        model,
        forward,
        encoder,
        lambda w, h: ((1, h // 16, w // 16), w * h // 1024),
        partial(qwen_flops, config),
        # Many shapes, as real rows have.
        [(32 * (12 + n % 9), 32 * (11 + n % 7)) for n in range(63)],
        device,
    )


def smol(device: str, checkpoint: str | None = None, small: bool = False) -> Tower:
    """SmolVLM-256M's, with random weights or a checkpoint's."""
    kind = transformers.Idefics3ForConditionalGeneration
    if checkpoint:
        model = kind.from_pretrained(checkpoint, dtype=working_type(device))
    else:
        vision = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512}
        vision["num_hidden_layers"] = 1 if small else 12
        text = {"hidden_size": 576, "num_attention_heads": 9, "num_hidden_layers": 0}
        config = transformers.Idefics3Config(
            vision_config=vision | {"patch_size": 16}, text_config=text, scale_factor=4
        )
        model = kind._from_config(config, dtype=working_type(device))
    del model.get_decoder().layers[:]
    model.to(device).eval()
    processor = transformers.Idefics3ImageProcessor(
        # Not Lanczos, for which transformers takes bicubic on an older torchvision.
        resample=Image.Resampling.BICUBIC,
        size={"longest_edge": 2048},
        max_image_size={"longest_edge": 512},
        image_mean=_HALF,
        image_std=_HALF,
    )

    def forward(pictures: list[Image.Image]) -> torch.Tensor:
        inputs = processor([pictures], return_tensors="pt").to(device)
        output = model.get_image_features(**inputs, return_dict=True).pooler_output
        return torch.cat([tile.flatten(0, -2) for tile in output])

    def plan(width: int, height: int) -> tuple[Grid, int]:
        tiles = 1 + 4 * (4 * height // width)
        return (tiles, 32, 32), 64 * tiles

    whole = transformers.Idefics3Processor(processor, _tokenizer(), image_seq_len=64)
    processing = Processing("SmolVLM", whole, model.config)
    encoder = AnyEncoder(copy.deepcopy(model), processing, None, working_type(device), device)
    flops = partial(_block_flops, model.config.vision_config.num_hidden_layers, 768, 3072)
    return Tower("SmolVLM", model, forward, encoder, plan, flops, [(800, 200), (800, 400)], device)
