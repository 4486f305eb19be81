"""Teaches SmolVLM2 the names of a few clips, and then asks stock transformers for them.

    python examples/finetune_signs.py sample-videos/asl_gestures --signs again bird learn

The folder has a clip for each sign, named for it, as intel-iot-devkit/sample-videos has. With one
clip a sign the model learns those clips, and not the language. It needs the `train` extra, and
takes about three minutes on a CPU.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

from mm_assets import open_cache, with_cache

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION = "Which sign is this?"


def build(clips: list[Path], output: Path) -> None:
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"<video>{QUESTION}"},
                {"role": "assistant", "content": clip.stem},
            ],
            "videos": [clip.name],
        }
        for clip in clips
    ]
    output.mkdir(parents=True, exist_ok=True)
    (output / "signs.json").write_text(json.dumps(rows, indent=1))
    # Three frames a clip keep it quick, and so few rows leave none to hold out.
    settings = ["video_fps=2", "video_max_frames=3", "test_fraction=0", "validation_fraction=0"]
    options = [f"--source={output}/signs.json", f"--model={MODEL}", f"--store={output}/store"]
    options += [f"--set={setting}" for setting in (*settings, f"image_root={clips[0].parent}")]
    subprocess.run([sys.executable, "-m", "mm_assets", "build", *options], check=True)


def train(cache: Any, adapter: Path, steps: int) -> None:
    args = SFTConfig(
        str(adapter),
        max_steps=steps,
        per_device_train_batch_size=len(cache),
        learning_rate=2e-3,
        bf16=torch.cuda.is_available(),
        activation_checkpointing=False,
        logging_steps=2,
        save_strategy="no",
        report_to="none",
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    trainer = with_cache(SFTTrainer)(model=MODEL, args=args, train_dataset=cache, peft_config=lora)
    trainer.train()
    trainer.save_model()


def ask(model: Any, processor: Any, clip: Path) -> str:
    """Stock transformers. The saved processor gets every frame, and chooses as the cache did."""
    with av.open(clip) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
        fps = float(file.streams.video[0].average_rate)
    metadata = {"fps": fps, "total_num_frames": len(frames), "duration": len(frames) / fps}
    chat = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=prompt, videos=[frames], video_metadata=[metadata], return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--signs", nargs="+", default=["again", "bird", "learn"])
    parser.add_argument("--output", type=Path, default=Path("smolvlm2-signs"))
    parser.add_argument("--steps", type=int, default=16)
    options = parser.parse_args()
    named = {path.stem: path for path in options.folder.resolve().iterdir()}
    if missing := [sign for sign in options.signs if sign not in named]:
        parser.error(f"{options.folder} has no clip named {missing[0]}. Give others as --signs.")
    clips, adapter = [named[sign] for sign in options.signs], options.output / "adapter"
    build(clips, options.output)
    train(open_cache(options.output / "store", split="train"), adapter, options.steps)

    base = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    tuned, saved = PeftModel.from_pretrained(base, adapter), AutoProcessor.from_pretrained(adapter)
    for clip in clips:
        print(f"{clip.name}: {ask(tuned, saved, clip).strip()}")
