"""A GRPO step of SmolVLM2 from the cache and from pixels.

    python -m benchmarks.grpo [--generations N] [--tokens N] [--rounds N] [--no-tiling]

A step makes 2 completions of exactly 64 tokens, as for a short answer, to one question about an
image of 640 by 480, which the checkpoint cuts into 13 tiles. It then trains a LoRA adapter of the
language model on them. TRL's defaults, 8 completions of up to 512 tokens, take too long on a CPU.
Longer completions shrink the gain, since the cache saves nothing there.

The stock trainer is given its best case. There is no reference model, so it runs the tower only
twice for each completion. Gradient checkpointing is off, since with it the stock trainer also takes
gradients through its frozen tower. The weights are in bfloat16 where the device has that type,
since the tower does not run under autocast when the model generates.

The two trainers take turns in one process. Each first takes a step on a question with no image, to
warm up. The build is not timed.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image, List
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.chats import downloaded, write_rows
from benchmarks.encoding.builds import run_module
from benchmarks.figure import show_speed
from mm_assets import open_cache, with_cache
from mm_assets.encoders.running.devices import working_precision

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
PRECISION = working_precision(DEVICE, "bfloat16")


def build(folder: Path, tiling: bool) -> None:
    write_rows(source := folder / "source", 1, pictures=True)
    row = json.loads((source / "rows.jsonl").read_text())
    prompts = [{"prompt": "Say hello."}, {"prompt": row["messages"][:1], "image": row["image"]}]
    (source / "rows.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in prompts))
    options = ["--source", source, "--model", downloaded(MODEL), "--store", folder / "store"]
    more = [] if tiling else ["--set", "image_splitting=false"]
    run_module("mm_assets", "build", *options, *more, folder=folder)


def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [float(len(completion[0]["content"])) for completion in completions]


def step_seconds(from_cache: bool, folder: Path, options: argparse.Namespace) -> float:
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    data: Any = open_cache(folder / "store", "all")
    assert [len(data.images(item)) for item in data] == [0, 1]
    model = AutoModelForImageTextToText.from_pretrained(downloaded(MODEL), dtype=PRECISION)
    processor = AutoProcessor.from_pretrained(downloaded(MODEL))
    processor.image_processor.do_image_splitting = options.tiling
    if not from_cache:
        images = [[], [str(folder / "source/0.jpg")]]
        rows = {"prompt": [item["messages"] for item in data], "images": images}
        data = Dataset.from_dict(rows).cast_column("images", List(Image()))
    args = GRPOConfig(
        str(folder / "run"),
        max_steps=2,
        num_generations=options.generations,
        per_device_train_batch_size=options.generations,
        max_completion_length=options.tokens,
        generation_kwargs={"min_new_tokens": options.tokens},
        shuffle_dataset=False,
        activation_checkpointing=False,
        use_cpu=DEVICE == "cpu",
        bf16=PRECISION == "bfloat16",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    adapter = LoraConfig(r=16, target_modules=r".*text_model.*_proj")
    kind = with_cache(GRPOTrainer) if from_cache else GRPOTrainer
    own = {"processing_class": processor, "callbacks": [Clock()], "peft_config": adapter}
    trainer = kind(model, reward, args, data, **own)
    trainer.train()
    way = "cache" if from_cache else "pixels"
    print(f"{way}: {ends[1] - ends[0]:.2f} s; {trainer.state.num_input_tokens_seen} tokens in all")
    return ends[1] - ends[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="A GRPO step from the cache and from pixels.")
    parser.add_argument("--generations", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64, help="Of each completion.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-tiling", dest="tiling", action="store_false")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        build(Path(name), options.tiling)
        pairs = [
            [step_seconds(from_cache, Path(name), options) for from_cache in (True, False)]
            for _ in range(options.rounds)
        ]
    work = (
        f"A `GRPOTrainer` step of SmolVLM2-256M with LoRA in {PRECISION}: {options.generations} "
        f"completions of {options.tokens} tokens, on an image of "
        f"{'13 tiles' if options.tiling else 'one tile'}"
    )
    show_speed(work, "from pixels", pairs)


if __name__ == "__main__":
    main()
