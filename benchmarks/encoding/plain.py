"""The baseline: the script that one would write without mm-assets. It imports none of it.

python -m benchmarks.encoding.plain {loop,map} SHARD MODEL OUT
"""

import io
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from qwen_vl_utils.vision_process import fetch_image, to_rgb
from safetensors.torch import load_file
from torch import nn
from transformers import (
    AutoTokenizer,
    Qwen2VLImageProcessor,
    Qwen3VLVisionConfig,
    Qwen3VLVisionModel,
)

_CAP = 960
_REFERENCE = re.compile(r"<image_start>\[(.*?)\]<image_end>")


class Pixels:
    def __init__(self, model: Path) -> None:
        self._processor = Qwen2VLImageProcessor.from_pretrained(model)

    def __call__(self, files: Sequence[bytes]) -> tuple[torch.Tensor, torch.Tensor]:
        images = []
        for data in files:
            image = to_rgb(Image.open(io.BytesIO(data)))
            if (scale := _CAP / max(image.size)) < 1:
                size = [max(1, round(side * scale)) for side in image.size]
                image = image.resize(size, Image.Resampling.BICUBIC)
            images.append(fetch_image({"image": image}))
        inputs = self._processor(images, return_tensors="pt")
        return inputs["pixel_values"], inputs["image_grid_thw"]


class _Head(nn.Module):
    def __init__(self, vision: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(vision["hidden_size"], eps=1e-6)
        self.linear_fc1 = nn.Linear(vision["hidden_size"], vision["bsq_hidden_dim"])
        self.linear_fc2 = nn.Linear(vision["bsq_hidden_dim"], vision["bsq_dim"])

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.linear_fc2(nn.functional.gelu(self.linear_fc1(self.norm(rows))))


class Tower:
    """Stock `Qwen3VLVisionModel` with SDPA. The heads stand in for the mergers, which never run."""

    def __init__(self, model: Path, dtype: torch.dtype) -> None:
        vision = json.loads((model / "bsq_encoder/config.json").read_text())
        config = Qwen3VLVisionConfig(**vision, attn_implementation="sdpa")
        with torch.device("meta"):
            tower = Qwen3VLVisionModel(config)
            tower.merger = _Head(vision)
            tower.deepstack_merger_list = nn.ModuleList(
                _Head(vision) for _ in config.deepstack_visual_indexes
            )
        tower.rotary_emb = type(tower.rotary_emb)(config)
        weights = {}
        for name, tensor in load_file(model / "bsq_encoder/model.safetensors").items():
            renamed = name.replace("bsq_input_proj_list_", "deepstack_merger_list.")
            weights[renamed.replace("bsq_input_proj", "merger")] = tensor.to(dtype)
        tower.load_state_dict(weights, assign=True)
        self._tower = tower.eval()

    @torch.inference_mode()
    def __call__(self, pixels: torch.Tensor, grids: torch.Tensor) -> np.ndarray:
        output = self._tower(pixels, grids)
        levels = [output.pooler_output, *output.deepstack_features]
        values = torch.cat([level.view(len(pixels) // 4, -1) for level in levels], dim=1)
        return np.packbits((values > 0).numpy(), axis=1)


class _Script:
    def __init__(self, model: Path) -> None:
        self._pixels, self._tower = Pixels(model), Tower(model, torch.bfloat16)
        self._tokenizer = AutoTokenizer.from_pretrained(model)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        text = (
            f"<|im_start|>user\n{row['Question']}<|im_end|>\n<|im_start|>assistant\n"
            f"{row['Text Reasoning Trace']}\nFinal Answer: {row['Final Answer']}<|im_end|>\n"
        )
        pixels, grids = self._pixels([row[key]["bytes"] for key in _REFERENCE.findall(text)])
        pads = ("<|image_pad|>" * (int(grid.prod()) // 4) for grid in grids)
        text = _REFERENCE.sub(lambda _: f"<|vision_start|>{next(pads)}<|vision_end|>", text)
        return {
            "input_ids": self._tokenizer(text)["input_ids"],
            "codes": self._tower(pixels, grids).tobytes(),
        }


def main(way: str, shard: Path, model: Path, out: Path) -> None:
    script = _Script(model)
    if way == "loop":
        rows = (batch.to_pylist()[0] for batch in pq.ParquetFile(shard).iter_batches(1))
        pq.write_table(pa.Table.from_pylist([script(row) for row in rows]), out)
    else:
        from datasets import Dataset

        dataset = Dataset.from_parquet(str(shard), cache_dir=f"{out}.cache")
        # A given fingerprint spares it hashing the whole tower.
        done = dataset.map(script, remove_columns=dataset.column_names, new_fingerprint="plain")
        done.to_parquet(out)


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
