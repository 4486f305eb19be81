"""What one would write with `datasets` and the stock processor: ids and labels."""

import os
import sys

import datasets
from transformers import AutoProcessor


def main(source: str, model: str, out: str) -> None:
    processor = AutoProcessor.from_pretrained(model)
    rows = datasets.load_dataset("json", data_files=source, cache_dir=out)["train"]

    def prepare(batch: dict) -> dict:
        chats = [[_as_parts(message) for message in chat] for chat in batch["messages"]]
        texts = processor.apply_chat_template(chats)
        prompts = processor.apply_chat_template([c[:-1] for c in chats], add_generation_prompt=True)
        replies = [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
        taught = processor.tokenizer(replies, add_special_tokens=False)["input_ids"]
        input_ids = processor.tokenizer(texts)["input_ids"]
        labels = [
            [-100] * (len(ids) - len(reply)) + ids[-len(reply) :]
            for ids, reply in zip(input_ids, taught, strict=True)
        ]
        return {"input_ids": input_ids, "labels": labels}

    cores = len(os.sched_getaffinity(0))
    mapped = rows.map(prepare, batched=True, num_proc=cores, remove_columns=rows.column_names)
    print(sum(len(chunk.flatten()) for chunk in mapped.data["input_ids"].chunks))


def _as_parts(message: dict) -> dict:
    return {"role": message["role"], "content": [{"type": "text", "text": message["content"]}]}


if __name__ == "__main__":
    main(*sys.argv[1:])
