"""A trainer that predicts by generating. As a script, one of two ranks that do so."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from mm_assets import open_cache, with_cache
from mm_assets_tests.kit.trainers import load

STEPS = {"max_new_tokens": 5}


def predicting(model, cache, folder, kind=Seq2SeqTrainer, **own):
    args = Seq2SeqTrainingArguments(
        folder,
        predict_with_generate=True,
        generation_max_length=STEPS["max_new_tokens"],
        per_device_eval_batch_size=4,
        max_steps=1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    return with_cache(kind)(model, args, train_dataset=cache, **own)


def _run_rank(folder, model, store):
    rank, cache = int(os.environ["RANK"]), open_cache(store, "all")
    torch.distributed.init_process_group("gloo", (folder / "group").as_uri(), None, 2, rank)
    made = predicting(load(model), cache, folder).predict(cache)
    np.savez(folder / f"{rank}.npz", predictions=made.predictions, labels=made.label_ids)


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]), *sys.argv[2:])
