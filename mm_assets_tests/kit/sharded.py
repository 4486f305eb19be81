"""One rank of runs under ZeRO-3 or FSDP2 on a CPU. Each saves its model as a user would."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import DistributedType, state

from mm_assets import open_cache, with_cache
from mm_assets_tests.kit.trainers import TRAINERS, arguments, load_afresh, lora

ZERO_3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 0,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 10**5,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}


def zero_3():
    import deepspeed

    # So that it sends through gloo, and compiles no operator of its own for shared memory.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Accelerate would take a machine without GPUs for a single process.
    state.PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    return {"deepspeed": ZERO_3, "use_cpu": False}


def fsdp_2():
    """torch shards on a CPU, but Accelerate asks it to only where there is a GPU."""
    start = state.AcceleratorState.__init__

    def start_sharded(self, *given, fsdp_plugin=None, **named):
        start(self, *given, fsdp_plugin=fsdp_plugin, **named)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            state.PartialState().distributed_type = DistributedType.FSDP

    state.AcceleratorState.__init__ = start_sharded
    return {"fsdp": True, "fsdp_config": {"version": 2}}


def run(folder, sharding, jobs):
    meeting, rank = (folder / "group").as_uri(), int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", meeting, timedelta(seconds=120), 2, rank)
    options = {"zero_3": zero_3, "fsdp_2": fsdp_2}[sharding]()
    for name, job in jobs.items():
        kind = TRAINERS[job["kind"]]
        args = arguments(kind, folder / name, **options, **job["args"])
        trainer = with_cache(kind)(
            model=load_afresh(job["model"]),  # ZeRO-3 shards it as it loads, which a copy loses.
            args=args,
            train_dataset=open_cache(job["store"], "all"),
            **{"peft_config": lora()} if job["lora"] else {},
            **job["own"],
        )
        trainer.train()
        weights = list(trainer.model.parameters())
        assert any(hasattr(one, "ds_id") or hasattr(one, "placements") for one in weights)
        trainer.save_model()


if __name__ == "__main__":
    run(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))
