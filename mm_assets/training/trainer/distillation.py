"""The distillation loss of a batch, summed over its taught tokens."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import kl_div


def distillation(logits: Tensor, teacher: Mapping[str, Tensor]) -> Tensor:
    """KL from the teacher, over its top-k tokens and one bucket for all the others."""
    ids = teacher["teacher_ids"].to(logits.device).long()
    theirs = torch.cat([teacher["teacher_logprobs"], teacher["teacher_other_logprob"][:, None]], 1)
    student = logits.float().log_softmax(-1)
    lowest = torch.finfo(student.dtype).min
    other = student.scatter(1, ids, lowest).logsumexp(1, keepdim=True)
    ours = torch.cat([student.gather(1, ids), other], 1)
    # Normalised again, since float16 has rounded the teacher's values.
    target = theirs.to(ours).log_softmax(1)
    return kl_div(ours, target, log_target=True, reduction="sum")
