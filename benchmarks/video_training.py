"""A SmolVLM2 training step on a clip, from the cache and from the file with a frozen tower.

    python -m benchmarks.video_training --source FILE [--full] [--precision bfloat16]

The source is a JSON array of chats with one clip each, in LLaMA-Factory's style. Each of its first
rows is a pair of steps, one each way, with the checkpoint's own frames. Both ways are transformers'
`Trainer` with AdamW, and train LoRA on the language model, or with `--full` all of it. TRL takes no
clips, so the file is read by a collator that calls PyAV and the stock processor. A step on a text
row warms up each run. The clock covers the next step and the loading of one batch, and the two ways
must report the same loss.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import av
import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.video_utils import VideoMetadata

from mm_assets import building, open_cache, with_cache
from mm_assets.settings.resolution import flag_layer, merge

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
_TEXT = {"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hi."}]}


def read_clip(path: Path, sampler: Any) -> dict[str, Any]:
    """As transformers' own examples do it: only the chosen frames are converted."""
    with av.open(path) as file:
        stream = file.streams.video[0]
        stream.thread_type, fps = "AUTO", float(stream.average_rate)
        metadata = VideoMetadata(stream.frames, fps, duration=stream.frames / fps)
        metadata.frames_indices = chosen = list(sampler.sample_frames(metadata))
        numbered = enumerate(file.decode(stream))
        frames = [frame.to_ndarray(format="rgb24") for n, frame in numbered if n in chosen]
    return {"videos": [np.stack(frames)], "video_metadata": [metadata], "do_sample_frames": False}


def from_file(processor: Any, root: Path, rows: list[dict[str, Any]]) -> dict[str, Any]:
    (row,) = rows
    chat = []
    for message in row["messages"]:
        *before, text = message["content"].split("<video>")
        parts = [*({"type": "video"} for _ in before), {"type": "text", "text": text}]
        chat.append({"role": message["role"], "content": parts})
    clip = read_clip(root / row["videos"][0], processor.video_processor) if "videos" in row else {}
    batch = dict(processor(text=processor.apply_chat_template(chat), **clip, return_tensors="pt"))
    assert batch["input_ids"][0].equal(row["input_ids"]), "the two ways have other ids"
    return batch | {"labels": row["labels"][None]}


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def step(kind: Any, options: Any, folder: Path, **data: Any) -> tuple[float, float]:
    """Seconds and loss. The loader reads one batch ahead, so `data` has the clip twice."""
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    if not options.full:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=16, target_modules=r".*text_model.*_proj"))
    args = TrainingArguments(
        str(folder / "run"),
        max_steps=2,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=options.precision == "bfloat16",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = kind(model=model, args=args, callbacks=[clock := Clock()], **data)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return clock.ends[1] - clock.ends[0], trainer.state.log_history[1]["loss"]


def compare(options: Any, folder: Path) -> None:
    source = options.source.resolve()
    rows = [_TEXT, *json.loads(source.read_bytes())[: options.rows]]
    (folder / "rows.json").write_text(json.dumps(rows))
    places = {
        "source": folder / "rows.json",
        "image_root": source.parent,
        "store": folder / "store",
    }
    settings = {name: str(place) for name, place in places.items()} | {"model": MODEL}
    building.build(lambda: merge([flag_layer(settings)], None), history=False)
    cache, ratios = open_cache(folder / "store", "all"), []
    if len(cache) != len(rows):
        raise RuntimeError(cache.rejects.to_string())
    cache = cache.select(cache.manifest["row"].argsort())
    collator = partial(from_file, AutoProcessor.from_pretrained(MODEL), source.parent)
    for number in range(1, len(rows)):
        order = [0, number, number]
        labelled = [rows[n] | {k: cache[n][k] for k in ("input_ids", "labels")} for n in order]
        ours, loss = step(with_cache(Trainer), options, folder, train_dataset=cache.select(order))
        plain, same = step(Trainer, options, folder, train_dataset=labelled, data_collator=collator)
        if abs(loss - same) > 0.05 * same:
            raise RuntimeError(f"The loss is {loss} from the cache, and {same} from the file")
        frames = len(cache[number]["preprocessing"]["videos"][0]["frames"])
        print(f"{frames} frames: {ours:.2f} s from the cache, {plain:.2f} s from the file")
        ratios.append(plain / ours)
    print(f"{statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description="A training step from the cache and from a clip.")
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=3)
    parser.add_argument("--full", action="store_true", help="Train the whole language model.")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as folder:
        compare(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
