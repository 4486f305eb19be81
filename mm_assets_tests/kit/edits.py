"""Changes to a checkpoint, and a comparison of two caches."""

import numpy as np
import torch

from mm_assets_tests.kit.checkpoints import edit_tensors


def nudge_weight(model, name="model.visual.blocks.0.norm1.bias"):
    edit_tensors(model, name, lambda tensors: tensors.update({name: tensors[name] + 0.5}))


def assert_same_samples(ours, theirs, *, but=()):
    """Codes may differ within the tolerance, since batch mates differ."""
    assert len(ours) == len(theirs)
    assert ours.rejects.equals(theirs.rejects)
    for one, other in zip(ours, theirs, strict=True):
        for name in one.keys() - {"visual_codes_packed", *but}:
            if isinstance(one[name], torch.Tensor):
                assert torch.equal(one[name], other[name]), name
            else:
                assert one[name] == other[name], name
        differing = np.unpackbits(
            (one["visual_codes_packed"] ^ other["visual_codes_packed"]).numpy()
        )
        assert differing.mean() <= 0.005
