"""The same prompts for GRPO from a cache and from pixels."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
from datasets import Dataset, Image, List
from transformers import AutoConfig
from trl import GRPOTrainer

from mm_assets import open_cache, with_cache
from mm_assets_tests.kit import sharded
from mm_assets_tests.kit.chats import Chats
from mm_assets_tests.kit.trainers import EXCHANGES, arguments, freeze_by_name, load

FIELDS = [
    {"solution": str(n), "level": n, "share": n / 2, "tags": [n, 1], "note": "x" if n else None}
    for n in range(len(EXCHANGES))
]
_FROM_OTHERS = ("images", "sample_id", "trainer_state", "log_extra", "log_metric")


class Reward:
    """Tells nearly any two completions apart, and keeps what it is given."""

    def __init__(self):
        self.calls = []

    def __call__(self, prompts, completion_ids, solution, **others):
        fields = {name: repr(value) for name, value in others.items() if name not in _FROM_OTHERS}
        asked = [[(m["role"], _texts(m)) for m in prompt] for prompt in prompts]
        self.calls.append({"prompts": asked, "completion_ids": completion_ids, **fields})
        return [
            sum(ids) % 17 * (int(n) + 1) for ids, n in zip(completion_ids, solution, strict=True)
        ]


def _texts(message):
    return [part.get("text") or part["type"] for part in message["content"]]


def _prompt(images, asked):
    parts = [*[{"type": "image", "text": None}] * len(images), {"type": "text", "text": asked}]
    return [{"role": "user", "content": parts}]


def write_prompts(folder, model):
    rows = [
        {"prompt": _prompt(images, asked), "images": images, **fields}
        for (images, asked, *_), fields in zip(EXCHANGES, FIELDS, strict=True)
    ]
    return Chats(folder, model).write("rows.jsonl", rows)


def _arguments(chats, options):
    config = AutoConfig.from_pretrained(chats.model)
    # A random model draws a clip's placeholder, which TRL alone would let through.
    pads = [getattr(config, f"{kind}_token_id", None) for kind in ("image", "video")]
    usual = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 8,
        "num_generations": 2,
        "max_completion_length": 5,
        "max_steps": 4,
        "generation_kwargs": {"suppress_tokens": [pad for pad in pads if pad is not None]},
    }
    return arguments(GRPOTrainer, chats.folder, **usual | options)


def from_cache(chats, own=None, kind=GRPOTrainer, **options):
    cache = open_cache(chats.store, "all")
    own = {"model": load(chats.model), "reward_funcs": Reward(), **(own or {})}
    args = _arguments(chats, options)
    return with_cache(kind)(args=args, train_dataset=cache, eval_dataset=cache, **own)


def from_pixels(chats, own=None, cut="projector", kind=GRPOTrainer, **options):
    rows = [
        {"prompt": _prompt(images, asked), "images": [str(chats.source / n) for n in images], **f}
        for (images, asked, *_), f in zip(EXCHANGES, FIELDS, strict=True)
    ]
    rows = Dataset.from_list(rows).cast_column("images", List(Image()))
    own = {"model": load(chats.model), "reward_funcs": Reward(), **(own or {})}
    args = _arguments(chats, options)
    return freeze_by_name(kind(args=args, train_dataset=rows, eval_dataset=rows, **own), cut)


def _run_rank(folder, model):
    """Completions after the first step show that the weights agree.

    Once a rank's batch has no image, the stock trainer fails if it is sharded or logs images.
    """
    chats, rank = Chats(folder, model), int(os.environ["RANK"])
    meeting = (folder / "group").as_uri()
    torch.distributed.init_process_group("gloo", meeting, timedelta(seconds=120), 2, rank)

    def calls(make, **options):
        options |= {"beta": 0.5, "per_device_train_batch_size": 2, "learning_rate": 0.3}
        trainer = make(chats, {"reward_funcs": (reward := Reward())}, **options)
        trainer.train()
        assert trainer.is_fsdp_enabled == ("fsdp" in options)
        return reward.calls

    found, expected = calls(from_cache), calls(from_pixels, log_multimodal=False)
    assert len(expected) == 4
    assert found == expected, (found, expected)
    found = calls(from_cache, **sharded.fsdp_2())
    assert found == expected, (found, expected)


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]), sys.argv[2])
