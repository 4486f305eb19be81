"""Changes to a checkpoint, and a comparison of two caches."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def nudge_weight(model, name="model.visual.blocks.0.norm1.bias"):
    index = json.loads((model / "model.safetensors.index.json").read_text())
    path = model / index["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name] += 0.5
    save_file(tensors, path, {"format": "pt"})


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
