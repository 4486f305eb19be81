"""A SmolVLM2 training step from the cache, from pixels, and of the language model alone.

    python -m benchmarks.training [--rows N] [--rounds N] [--ways cache pixels]

A row is a short chat about one picture of 640 by 480. Each way is a fresh process that runs
TRL's `SFTTrainer` on the same rows, one a step, with the checkpoint's own tiling and a frozen
tower. The first step warms up. Activation checkpointing is off: with it, as TRL has it, the
stock trainer also takes gradients through its frozen tower, which would flatter the cache.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.chats import downloaded, write_rows
from benchmarks.encoding.builds import run_module
from benchmarks.figure import show_speed

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
WAYS = ("cache", "language model alone", "pixels")


def build(count: int, folder: Path) -> None:
    write_rows(source := folder / "source", count, pictures=True)
    options = ["--source", source, "--model", downloaded(MODEL), "--store", folder / "store"]
    run_module("mm_assets", "build", *options, folder=folder)


def trainer_for(way: str, folder: Path) -> Any:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForImageTextToText, AutoProcessor, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    from mm_assets import open_cache, with_cache
    from mm_assets.encoders.running.devices import working_precision

    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    cache, processor = open_cache(folder / "store", "all"), AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    kind, data = SFTTrainer, cache
    if way == "cache":
        kind = with_cache(SFTTrainer)
    elif way == "pixels":
        model.model.vision_model.requires_grad_(False)
        model.model.connector.requires_grad_(False)
        rows = [{"messages": item["messages"], "images": cache.images(item)} for item in cache]
        data = Dataset.from_list(rows)
    else:
        with torch.device("meta"):
            alone = LlamaForCausalLM(model.config.text_config)
        alone.model, alone.lm_head = model.model.text_model, model.lm_head
        model, processor = alone, processor.tokenizer
        rows = [{name: item[name].tolist() for name in ("input_ids", "labels")} for item in cache]
        data = Dataset.from_list(rows)
    args = SFTConfig(
        str(folder / "run"),
        max_steps=len(cache) + 1,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        max_length=None,
        activation_checkpointing=False,
        use_cpu=device == "cpu",
        bf16=working_precision(device, "bfloat16") == "bfloat16",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    return kind(model=model, args=args, train_dataset=data, processing_class=processor)


def measure(way: str, folder: Path) -> tuple[float, float]:
    """Seconds a step, with the loading of its batch, and the process's peak GB."""
    from transformers import TrainerCallback

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    trainer = trainer_for(way, folder)
    trainer.add_callback(Clock())
    trainer.train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return (ends[-1] - ends[0]) / (len(ends) - 1), peak


def main() -> None:
    parser = argparse.ArgumentParser(description="A training step from the cache and from pixels.")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS, help="The cache first.")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as name, fresh:
        build(options.rows, Path(name))
        rounds = [
            [fresh.submit(measure, way, Path(name)).result() for way in options.ways]
            for _ in range(options.rounds)
        ]
    for number, way in enumerate(options.ways):
        seconds, peaks = zip(*(one[number] for one in rounds), strict=True)
        ratios = [one[number][0] / one[0][0] for one in rounds]
        print(
            f"{way}: {statistics.median(seconds):.2f} s a step, {statistics.median(ratios):.2f} "
            f"times the cache's ({min(ratios):.2f} to {max(ratios):.2f}); {max(peaks):.2f} GB"
        )
        if way == "pixels":
            work = "An `SFTTrainer` step of SmolVLM2-256M, on an image of 13 tiles"
            show_speed(work, "from pixels", [(one[0][0], one[number][0]) for one in rounds])


if __name__ == "__main__":
    main()
