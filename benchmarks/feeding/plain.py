"""What one would write with `datasets` and the stock processor: ids, labels and features."""

import os
import sys

import datasets
import numpy as np
from PIL import Image
from transformers import AutoConfig, AutoProcessor


def main(source: str, model: str, out: str) -> None:
    processor, config = AutoProcessor.from_pretrained(model), AutoConfig.from_pretrained(model)
    rows = datasets.load_dataset("json", data_files=f"{source}/rows.jsonl", cache_dir=out)["train"]

    def prepare(batch: dict) -> dict:
        chats = [[_as_parts(message) for message in chat] for chat in batch["messages"]]
        texts = processor.apply_chat_template(chats)
        replies = processor.tokenizer(
            [
                text[len(prompt) :]
                for text, prompt in zip(
                    texts,
                    processor.apply_chat_template(
                        [c[:-1] for c in chats], add_generation_prompt=True
                    ),
                    strict=True,
                )
            ],
            add_special_tokens=False,
        )["input_ids"]
        pictures = [Image.open(f"{source}/{name}").convert("RGB") for name in batch["image"]]
        made = processor(text=texts, images=pictures)
        labels = [
            [-100] * (len(ids) - len(reply)) + ids[-len(reply) :]
            for ids, reply in zip(made["input_ids"], replies, strict=True)
        ]
        vision = config.vision_config
        width = (1 + len(vision.deepstack_visual_indexes)) * vision.out_hidden_size
        positions = (int(grid.prod()) // 4 for grid in made["image_grid_thw"])
        features = [np.zeros((n, width), np.int16).tobytes() for n in positions]
        return {"input_ids": made["input_ids"], "labels": labels, "features": features}

    mapped = rows.map(
        prepare,
        batched=True,
        batch_size=16,
        num_proc=len(os.sched_getaffinity(0)),
        remove_columns=rows.column_names,
    )
    lengths = mapped.data["input_ids"].chunks
    print(sum(len(chunk.flatten()) for chunk in lengths))


def _as_parts(message: dict) -> dict:
    shown, text = (
        message["content"].startswith("<image>"),
        message["content"].removeprefix("<image>"),
    )
    parts = [{"type": "image"}] * shown + [{"type": "text", "text": text}]
    return {"role": message["role"], "content": parts}


if __name__ == "__main__":
    main(*sys.argv[1:])
