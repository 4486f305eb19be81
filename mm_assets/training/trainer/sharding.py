"""What FSDP and ZeRO-3 need of a forward. Each call of a sharded module waits for every rank."""

import json
from collections.abc import Mapping
from typing import Any

from accelerate.utils import gather_object

from mm_assets.encoders.interface import PICTURES, RECIPE
from mm_assets.encoders.transformers.projector import project


def keep_step(model: Any, batch: Mapping[str, Any]) -> list[Any]:
    """Runs the projector on blanks, once for each picture that this rank has fewer than another.

    The backward passes must match too. So the output joins the embeddings, times zero, until the
    returned hooks are removed.
    """
    own = json.loads(batch.get(PICTURES, "[]"))
    extra = max(gather_object([own]), key=len)[len(own) :]
    if not extra:
        return []
    rows = project(model, json.loads(batch[RECIPE])["projectors"], None, extra)
    zero = sum((some * 0).sum() for some in rows.values())
    return [model.get_input_embeddings().register_forward_hook(lambda _, __, out: out + zero)]


def hold_loose_weights(outer: Any, model: Any) -> None:
    """A weight such as a learnt line break is used with the projector, outside its own module.

    ZeRO-3 is told to keep it whole for as long as `outer` runs, forward and backward.
    """
    for weight in model.base_model.parameters(recurse=False):
        if hasattr(weight, "ds_id"):
            from deepspeed import zero

            zero.register_external_parameter(outer, weight)
            weight.all_gather()


def gather_head(model: Any) -> None:
    """TRL reads the head's weight without calling the head.

    Unless FSDP2 has gathered that weight itself, each rank keeps only its own samples' gradient.
    """
    if hasattr(head := model.get_output_embeddings(), "unshard"):
        head.unshard()
