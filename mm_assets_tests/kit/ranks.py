"""A trainer for `torchrun`: resumes from a folder, takes some steps, and saves there again."""

import json
import os
import sys
from datetime import timedelta
from itertools import islice
from pathlib import Path

import numpy as np
import torch.distributed as dist

from mm_assets import ResumableLoader, TokenBudgetSampler

LENGTHS = np.random.default_rng(0).integers(20, 900, 203)


def train(folder, workers, steps):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    meeting = (folder / f"group-{size}").as_uri()
    dist.init_process_group("gloo", meeting, timedelta(seconds=60), size, rank)
    sampler = TokenBudgetSampler(LENGTHS, 2048, rank, size)
    loader = ResumableLoader(range(len(LENGTHS)), sampler, num_workers=workers, collate_fn=list)
    saved = folder / "saved.json"
    before = json.loads(saved.read_text()) if saved.exists() else {"seen": []}
    if "state" in before:
        loader.load_state_dict(before["state"])
    seen = before["seen"]
    dist.barrier()
    for batch in islice(loader, steps):
        # A collective in every step, as a gradient's is: uneven ranks would hang here.
        step = [None] * size
        dist.all_gather_object(step, batch)
        seen.append(step)
    if rank == size - 1:
        saved.write_text(json.dumps({"seen": seen, "state": loader.state_dict()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
