"""From a file of chats to a LoRA-tuned SmolVLM2, and its answers before and after.

    python examples/finetune_lora.py LLaMA-Factory/data/mllm_demo.json

It needs the `train` extra. On those six rows it takes a few minutes on a CPU.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

from mm_assets import open_cache, with_cache

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def build(source: str, store: Path) -> None:
    # One tile a picture keeps it quick, and six rows leave none to hold out.
    settings = ["image_splitting=false", "test_fraction=0", "validation_fraction=0"]
    options = [f"--source={source}", f"--model={MODEL}", f"--store={store}"]
    options += [f"--set={setting}" for setting in settings]
    subprocess.run([sys.executable, "-m", "mm_assets", "build", *options], check=True)


def train(cache: Any, adapter: Path, steps: int) -> None:
    args = SFTConfig(
        str(adapter),
        max_steps=steps,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        bf16=torch.cuda.is_available(),
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    trainer = with_cache(SFTTrainer)(model=MODEL, args=args, train_dataset=cache, peft_config=lora)
    trainer.train()
    trainer.save_model()


def answer(model: Any, processor: Any, question: dict[str, Any], pictures: list[Any]) -> str:
    """Stock transformers, from pixels."""
    prompt = processor.apply_chat_template([question], add_generation_prompt=True)
    inputs = processor(text=prompt, images=pictures or None, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def compare(cache: Any, adapter: Path) -> None:
    processor = AutoProcessor.from_pretrained(adapter)
    base = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, adapter)
    for item in cache.select(range(min(3, len(cache)))):
        question = next(message for message in item["messages"] if message["role"] == "user")
        pictures = cache.images(item)
        shown = [pictures[part["index"]] for part in question["content"] if "index" in part]
        with model.disable_adapter():
            print(f"before: {answer(model, processor, question, shown).strip()!r}")
        print(f"after:  {answer(model, processor, question, shown).strip()!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source")
    parser.add_argument("--output", type=Path, default=Path("smolvlm2-tuned"))
    parser.add_argument("--steps", type=int, default=45)
    options = parser.parse_args()
    build(options.source, options.output / "store")
    cache = open_cache(options.output / "store", split="train")
    train(cache, options.output / "adapter", options.steps)
    compare(cache, options.output / "adapter")
