"""Holds `uniar_loss` to UniAR's own classes. A script, for an environment that has them.

Its arguments are a store, the stand-in that built it, and a folder for a whole checkpoint.
"""

import itertools
import json
import shutil
import sys
from pathlib import Path
from unittest import TestCase

import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from uniar import UniARConfig, UniARForConditionalGeneration

from mm_assets import MMAssetsError, collate, collate_packed, freeze_tower, open_cache, uniar_loss

store, standin, whole = map(Path, sys.argv[1:])
cache = open_cache(store, "all")
ITEMS = [cache[index] for index in range(len(cache))]


def make(decoder, attention):
    torch.manual_seed(0)
    config = json.loads((standin / "config.json").read_text())
    config["text_config"] |= {
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "intermediate_size": 64,
        "initializer_range": 0.2,
        "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]},
    }
    config |= {"vistok_pred": True, "vistok_pred_layernorm": True, "dtype": "float32"}
    config |= {"visual_transformer_decoder": decoder, "visual_transformer_decoder_depth": 1}
    model = UniARForConditionalGeneration(UniARConfig(**config, attn_implementation=attention))
    for file in standin.glob("*.safetensors"):
        model.load_state_dict(load_file(file), strict=False)
    freeze_tower(model)
    return model


def upstream_sums(model, item):
    """Of one sample: its text from the forward that chats, and its bits as generation has them."""
    batch, codes = collate([item], cache.pad_token_id)
    ids, grids, hidden = batch["input_ids"], batch["image_grid_thw"], []
    layers = [part for name, part in model.visual.named_children() if "bsq_output" in name]
    hooks = [one.register_forward_pre_hook(lambda _, given: given[0].float()) for one in layers]
    hooks.append(
        model.model.language_model.norm.register_forward_pre_hook(lambda _, x: hidden.extend(x))
    )
    pictures = {}
    if len(codes):
        main, deep = model.visual.bsq_indices_to_features(codes.tensor, with_merger=True)
        model.model.get_image_features = lambda *_: ([main], deep)
        pictures = {"pixel_values": torch.zeros(1), "image_grid_thw": grids}
    mask = batch["attention_mask"]
    text = model(input_ids=ids, attention_mask=mask, labels=batch["labels"], **pictures).loss
    for hook in hooks:
        hook.remove()
    positions = model.model.get_rope_index(ids, grids if len(codes) else None, None, mask)[0]
    places, bits = batch["generated_sequence_mask"][0].nonzero()[:, 0], 0
    wanted = codes[batch["generated_flat_mask"]].long()
    for place, row in zip(places, wanted, strict=True):
        before = hidden[0][:, :place]
        if model.config.visual_transformer_decoder:
            causal = torch.full((1, 1, place, place), -torch.inf).triu(1)
            logits = model.visual_transformer_pred(before, causal, positions[..., :place])
        else:
            logits = model.output_layer_vistok(before[:, -1])
        bits += cross_entropy(logits.view(-1, 2), row.flatten(), reduction="sum")
    taught = (batch["labels"] != -100).sum()
    return torch.tensor([text * taught, taught, bits, wanted.numel()])


positions = [len(item["generated_flat_mask"]) for item in ITEMS]
assert 0 in positions
assert sum(positions) % len(positions)
for decoder, attention in itertools.product([False, True], ["sdpa", "eager"]):
    model = make(decoder, attention)
    with torch.no_grad():
        sums = torch.stack([upstream_sums(model, item) for item in ITEMS])
    for chosen in [*([index] for index in range(len(ITEMS))), list(range(len(ITEMS)))]:
        model.zero_grad()
        loss = uniar_loss(model, *collate([ITEMS[n] for n in chosen], cache.pad_token_id))
        text, taught, bits, drawn = sums[chosen].sum(0)
        torch.testing.assert_close(loss.text, text / taught, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(loss.bits, bits / max(drawn, 1), atol=1e-4, rtol=1e-4)
        loss.backward()
        trained = {name: w.grad for name, w in model.named_parameters() if w.requires_grad}
        assert [name for name, gradient in trained.items() if gradient is None] == []
    assert [name for name, gradient in trained.items() if not gradient.any()] == []

for packed in (collate_packed(ITEMS), collate(ITEMS, cache.pad_token_id, unpack=False)):
    with TestCase().assertRaisesRegex(MMAssetsError, "packed"):  # noqa: PT027
        uniar_loss(model, *packed)

other = make(False, "sdpa")
for weight in other.visual.parameters():
    weight.data += 0.1
with TestCase().assertRaisesRegex(MMAssetsError, "tower's weights are not"):  # noqa: PT027
    uniar_loss(other, *collate(ITEMS, cache.pad_token_id))

batch, _ = collate(ITEMS, cache.pad_token_id)
with TestCase().assertRaisesRegex(MMAssetsError, "neither features nor pixels"):  # noqa: PT027
    model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"])

torch.distributed.init_process_group(
    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)
model.zero_grad()
model.gradient_checkpointing_enable({"use_reentrant": False})
wrapped = DistributedDataParallel(model.train())
for item in ITEMS:  # It raises at the next step if a weight got no gradient.
    uniar_loss(wrapped, *collate([item], cache.pad_token_id)).backward()
model.zero_grad()
uniar_loss(wrapped, *collate(ITEMS, cache.pad_token_id)).backward()
for name, gradient in trained.items():
    torch.testing.assert_close(model.get_parameter(name).grad, gradient)

model.save_pretrained(whole)
for file in (*standin.glob("tokenizer*"), standin / "preprocessor_config.json"):
    shutil.copy(file, whole)
videos = {"video_processor_type": "Qwen3VLVideoProcessor"}
(whole / "video_preprocessor_config.json").write_text(json.dumps(videos))
