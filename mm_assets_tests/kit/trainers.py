"""The same rows for a trainer from a cache and from pixels. As a script, one rank of a run."""

import copy
import json
import os
import signal
import sys
from functools import cache
from pathlib import Path

import torch
from datasets import Dataset, Image, List
from peft import LoraConfig
from safetensors.torch import save_file
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from mm_assets import open_cache, with_cache
from mm_assets_tests.kit.chats import Chats, said

TRAINERS = {"Trainer": Trainer, "SFTTrainer": SFTTrainer, "DPOTrainer": DPOTrainer}
_CONFIGS = {
    Trainer: TrainingArguments,
    SFTTrainer: SFTConfig,
    DPOTrainer: DPOConfig,
    GRPOTrainer: GRPOConfig,
}
_VISION = ("visual", "vision_model", "vision_tower")
_PROJECTOR = ("merger", "connector", "multi_modal_projector")
_moves = {}
EXCHANGES = [
    (["0.png"], "What is this?", "A maze with a long way out of it.", "Soup."),
    ([], "Count to three.", "1, 2, 3.", "1, 3, and then a good deal more."),
    (["1.png", "3.png"], "Compare them.", "They differ.", "No."),
    ([], "Say hello.", "Hello.", "Goodbye."),
    (["3.png"], "And this one?", "It is square, more or less, and grey.", "It is round."),
    (["2.png"], "Look.", "Seen.", "Not seen at all."),
    (["1.png"], "Is it tall?", "Yes, it is.", "No."),
    ([], "Name a colour.", "Red, or else green.", "Seven."),
]
"""On two ranks with batches of one, the second rank's first two have no picture."""


def write_rows(folder, model, pairs=False, exchanges=EXCHANGES):
    rows = []
    for images, asked, chosen, rejected in exchanges:
        asked = "<image>" * len(images) + asked
        pair = {"prompt": asked, "chosen": chosen, "rejected": rejected, "images": images}
        rows.append(pair if pairs else said(asked, chosen, images=images))
    return Chats(folder, model).write("rows.jsonl", rows)


def load(folder, **options):
    """A copy costs a tenth of loading again."""
    if options.keys() - {"dtype"}:
        return load_afresh(folder, **options)
    stamps = tuple(path.stat().st_mtime_ns for path in sorted(Path(folder).iterdir()))
    return copy.deepcopy(_loaded(folder, stamps, **options))


def load_afresh(folder, **options):
    options = {"dtype": torch.float32, "use_kernels": False, **options}
    return AutoModelForImageTextToText.from_pretrained(folder, **options)


@cache
def _loaded(folder, stamps, **options):
    return load_afresh(folder, **options)


def lora(**options):
    return LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", **options)


def arguments(kind, folder, **options):
    """Plain SGD without clipping, under which a loss of the wrong scale shows in the weights."""
    usual = {
        "output_dir": str(folder / "run"),
        "per_device_train_batch_size": 2,
        "max_steps": 3,
        "optim": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "train_sampling_strategy": "sequential",
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return _CONFIGS[kind](**usual | options)


def from_cache(kind, chats, own=None, wrapping=None, **options):
    """`own` are the trainer's arguments, and `options` those of its `args`."""
    own = {"train_dataset": open_cache(chats.store, "all"), **(own or {})}
    own["model"] = own.get("model") or load(chats.model)
    return with_cache(wrapping or kind)(args=arguments(kind, chats.folder, **options), **own)


def from_pixels(kind, chats, own=None, cut="projector", **options):
    """The stock trainer, with the tower frozen by name."""
    processor, own = AutoProcessor.from_pretrained(chats.model), dict(own or {})
    rows = _pixel_rows(tuple((chats.source / f"{n}.png").read_bytes() for n in range(4)))
    if kind is not DPOTrainer:
        own["data_collator"] = lambda some: _collate(processor, some)
    args = arguments(kind, chats.folder, remove_unused_columns=False, **options)
    own["model"] = own.get("model") or load(chats.model)
    trainer = kind(
        args=args, train_dataset=rows, eval_dataset=rows, processing_class=processor, **own
    )
    return freeze_by_name(trainer, cut)


def freeze_by_name(trainer, cut):
    for name, weight in trainer.model.named_parameters():
        projects = any(part in name for part in _PROJECTOR)
        if (projects and cut == "projector") or (not projects and any(p in name for p in _VISION)):
            weight.requires_grad_(False)
    return trainer


@cache
def _pixel_rows(pictures):
    rows = [
        {
            "images": [{"bytes": pictures[int(name[0])], "path": None} for name in images],
            "prompt": [_turn("user", asked, len(images))],
            "chosen": [_turn("assistant", chosen)],
            "rejected": [_turn("assistant", rejected)],
        }
        for images, asked, chosen, rejected in EXCHANGES
    ]
    return Dataset.from_list(rows).cast_column("images", List(Image()))


def pixel_moves(kind, chats, cut="projector", **options):
    """Of `from_pixels`, which runs once for all the tests that are held to it."""
    key = (kind, chats.model, cut, *sorted(options.items()))
    if key not in _moves:
        _moves[key] = trained(from_pixels(kind, chats, cut=cut, **options))
    return _moves[key]


def trained(trainer, **options):
    """How far each weight has moved."""
    before = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
    trainer.train(**options)
    moves = {name: weight - before[name] for name, weight in trainer.model.state_dict().items()}
    return {name: move for name, move in moves.items() if move.any()}


def assert_same_moves(found, expected):
    size = max(move.abs().max() for move in expected.values())
    assert size > 1e-4
    for name in found.keys() | expected.keys():
        assert (found.get(name, 0) - expected.get(name, 0)).abs().max() < 1e-3 * size, name


def _turn(role, text, pictures=0):
    parts = [*[{"type": "image", "text": None}] * pictures, {"type": "text", "text": text}]
    return {"role": role, "content": parts}


def _collate(processor, rows):
    """Labels run from the end of the generation prompt to the last special token."""

    def tokenised(chats, **options):
        texts = processor.apply_chat_template(chats, **options)
        images = [row["images"] for row in rows]
        asked = {"padding": True, "padding_side": "right", "add_special_tokens": False}
        return processor(
            text=texts, images=images if any(images) else None, return_tensors="pt", **asked
        )

    batch = dict(tokenised([row["prompt"] + row["chosen"] for row in rows]))
    prompts = tokenised([row["prompt"] for row in rows], add_generation_prompt=True)
    ids, places = batch["input_ids"], torch.arange(batch["input_ids"].shape[1])
    special = torch.isin(ids, torch.tensor(list(processor.tokenizer.added_tokens_decoder)))
    ends = (places * special * batch["attention_mask"]).amax(1, keepdim=True)
    taught = (places >= prompts["attention_mask"].sum(1, keepdim=True)) & (places <= ends)
    return batch | {"labels": ids.where(taught, -100)}


class _Kill(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def _run(folder, model, jobs):
    if "RANK" in os.environ:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        torch.distributed.init_process_group(
            "gloo", (folder / "group").as_uri(), rank=rank, world_size=size
        )
    for name, job in jobs.items():
        own = {"callbacks": [_Kill(job.get("killed_at"))], **job.get("own", {})}
        chats = Chats(folder / name, model)
        moves = trained(from_cache(TRAINERS[job["kind"]], chats, own, **job["args"]))
        save_file(moves, chats.folder / f"moves-{os.environ.get('RANK', 0)}.safetensors")


if __name__ == "__main__":
    _run(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))
