"""Items as `open_cache` gives them, made without a store."""

import numpy as np
import torch

PAD, VISION_START, VISION_END, IMAGE_PAD = 0, 1, 2, 3
VOCABULARY = 64


def make_item(seed, observed=((4, 6),), generated=((2, 4), (6, 2)), *, shape=(4, 4, 64)):
    """Returns the item and its true bits. Images are given as (height, width) in patches."""
    generator = np.random.default_rng(seed)

    def turn(grids):
        ids = []
        for height, width in grids:
            ids += generator.integers(4, VOCABULARY, generator.integers(0, 5)).tolist()
            ids += [VISION_START, *[IMAGE_PAD] * (height * width // 4), VISION_END]
        return [5, *ids, *generator.integers(4, VOCABULARY, generator.integers(1, 9)).tolist()]

    prefix = turn(observed)
    input_ids = torch.tensor(prefix + turn(generated))
    answer = torch.arange(len(input_ids)) >= len(prefix)
    pads = input_ids == IMAGE_PAD
    supervised = answer & ~pads & (input_ids != VISION_END)
    positions = int(pads.sum())
    bits = generator.integers(0, 2, (positions, *shape), dtype=np.uint8)
    grids = [(1, *grid) for grid in (*observed, *generated)]
    item = {
        "sample_id": f"sample-{seed}",
        "input_ids": input_ids,
        "labels": torch.where(supervised, input_ids, -100),
        "prefix_length": len(prefix),
        "image_grid_thw": torch.tensor(grids),
        "image_roles": ["observation"] * len(observed) + ["generated_state"] * len(generated),
        "image_pad_mask": pads,
        "generated_sequence_mask": pads & answer,
        "generated_flat_mask": answer[pads],
        "generated_image_token_counts": torch.tensor([h * w // 4 for h, w in generated]),
        "visual_codes_packed": torch.from_numpy(np.packbits(bits.reshape(positions, -1), axis=1)),
        "visual_codes_shape": bits.shape,
        "visual_codes_dtype": "bits",
        "extras": {
            "deepstack_0": torch.from_numpy(generator.random((positions, 3), np.float32)),
            "teacher_ids": input_ids[supervised, None].int(),
        },
        "position_extras": ("deepstack_0",),
        "preprocessing": {"merge_size": 2},
    }
    return item, torch.from_numpy(bits)
