"""Full-size towers, as transformers runs them and as a build does, from a picture's file on."""

import copy
import io
import json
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
        options = {"max_patches": 4096, "threads": core_count(), "precision": "bfloat16"}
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
        """JPEGs of smooth noise."""
        random, files = np.random.default_rng(0), []
        for number in range(count):
            width, height = self.sizes[number % len(self.sizes)]
            small = Image.fromarray(random.integers(256, size=(24, 24, 3), dtype=np.uint8))
            small.resize((width, height)).save(saved := io.BytesIO(), "JPEG", quality=90)
            files.append(saved.getvalue())
        return files


def working_type(device: str) -> torch.dtype:
    return getattr(torch, working_precision(device, "bfloat16"))


def _block_flops(depth: int, width: int, inner: int, grid: Grid) -> float:
    patches = grid[1] * grid[2]
    return 2.0 * grid[0] * patches * depth * width * (4 * width + 2 * inner + 2 * patches)


def qwen(device: str) -> Tower:
    config = transformers.Qwen3VLVisionConfig(attn_implementation="sdpa")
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
        partial(_block_flops, config.depth, config.hidden_size, config.intermediate_size),
        # Many shapes, as real rows have.
        [(32 * (12 + n % 9), 32 * (11 + n % 7)) for n in range(63)],
        device,
    )


def smol(device: str, checkpoint: str | None = None) -> Tower:
    """SmolVLM-256M's, with random weights or a checkpoint's."""
    kind = transformers.Idefics3ForConditionalGeneration
    if checkpoint:
        model = kind.from_pretrained(checkpoint, dtype=working_type(device))
    else:
        vision = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512}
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

    words = Tokenizer(WordLevel({"?": 0}, unk_token="?"))
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words)
    whole = transformers.Idefics3Processor(processor, tokenizer, image_seq_len=64)
    processing = Processing("SmolVLM", whole, model.config)
    encoder = AnyEncoder(copy.deepcopy(model), processing, None, working_type(device), device)
    flops = partial(_block_flops, 12, 768, 3072)
    return Tower("SmolVLM", model, forward, encoder, plan, flops, [(800, 200), (800, 400)], device)
