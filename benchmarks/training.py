"""A SmolVLM2 training step from the cache, from pixels, and of the language model alone.

    python -m benchmarks.training --source FILE [--rows N] [--rounds N]

The source is a JSON array of chats in LLaMA-Factory's style. Each way is a fresh process that runs
TRL's `SFTTrainer` with its defaults, on the same rows, one a step, with the checkpoint's own tiling
and a frozen tower. The first step warms up.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
WAYS = ("cache", "language model alone", "pixels")


def build(source: Path, count: int, folder: Path) -> None:
    from mm_assets import building
    from mm_assets.settings.resolution import flag_layer, merge

    rows = [row for row in json.loads(source.read_bytes()) if len(row["images"]) == 1][:count]
    (folder / "rows.json").write_text(json.dumps(rows))
    flags = {"source": folder / "rows.json", "image_root": source.parent, "store": folder / "store"}
    settings = {name: str(place) for name, place in flags.items()} | {"model": MODEL}
    building.build(lambda: merge([flag_layer(settings)], None), history=False)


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
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as name, fresh:
        fresh.submit(build, options.source.resolve(), options.rows, Path(name)).result()
        rounds = [
            [fresh.submit(measure, way, Path(name)).result() for way in WAYS]
            for _ in range(options.rounds)
        ]
    for number, way in enumerate(WAYS):
        seconds, peaks = zip(*(one[number] for one in rounds), strict=True)
        ratios = [one[number][0] / one[0][0] for one in rounds]
        print(
            f"{way}: {statistics.median(seconds):.2f} s a step, {statistics.median(ratios):.2f} "
            f"times the cache's ({min(ratios):.2f} to {max(ratios):.2f}); {max(peaks):.2f} GB"
        )


if __name__ == "__main__":
    main()
