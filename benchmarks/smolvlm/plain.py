"""The baseline: the stock processor and tower in bfloat16, a row at a time, on all cores."""

import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor


def main(way: str, source: str, checkpoint: str, out: str) -> None:
    processor = AutoProcessor.from_pretrained(checkpoint)
    model = AutoModel.from_pretrained(checkpoint, dtype=torch.bfloat16)

    @torch.inference_mode()
    def prepare(row: dict) -> dict:
        asked, reply = (message["content"].removeprefix("<image>") for message in row["messages"])
        picture = {"type": "image", "image": Image.open(f"{source}/{row['image']}").convert("RGB")}
        chat = [
            {"role": "user", "content": [picture, {"type": "text", "text": asked}]},
            {"role": "assistant", "content": [{"type": "text", "text": reply}]},
        ]
        made = processor.apply_chat_template(
            chat, tokenize=True, return_dict=True, return_tensors="pt"
        )
        tiles = model.get_image_features(made.pixel_values, made.pixel_attention_mask)
        features = torch.cat(list(tiles.pooler_output)).view(torch.int16)
        return {"input_ids": made.input_ids[0].tolist(), "features": features.numpy().tobytes()}

    if way == "loop":
        rows = map(json.loads, Path(source, "rows.jsonl").read_text().splitlines())
        pq.write_table(pa.Table.from_pylist(list(map(prepare, rows))), out)
    else:
        from datasets import Dataset

        dataset = Dataset.from_json(f"{source}/rows.jsonl", cache_dir=f"{out}.cache")
        # A given fingerprint spares it hashing the model.
        dataset.map(prepare, new_fingerprint="plain").to_parquet(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
