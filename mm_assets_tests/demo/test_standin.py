import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from mm_assets.demo.standin import write_standin


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_standin(tmp_path_factory.mktemp("standin"))


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_the_seed_decides_the_weights_and_nothing_else(folder, tmp_path):
    first = contents(folder)
    assert contents(write_standin(tmp_path)) == first
    other = contents(write_standin(tmp_path, seed=1))
    assert {name for name in first if first[name] != other[name]} == {
        name for name in first if name.endswith(".safetensors")
    }


def test_the_index_lists_every_weight_and_both_towers_are_equal(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    assert index == {name: file for file, weights in shards.items() for name in weights}
    rooted = {name: shards[file][name] for name, file in index.items() if ".visual." in name}
    assert len({index[name] for name in rooted}) == len(shards) - 1
    assert {weight.dtype for weight in rooted.values()} == {torch.bfloat16}
    alone = load_file(folder / "bsq_encoder/model.safetensors")
    alone = {f"model.visual.{name}": weight for name, weight in alone.items()}
    torch.testing.assert_close(alone, rooted, rtol=0, atol=0)


def test_transformers_loads_a_tokenizer_that_agrees_with_the_config(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    assert config["mm_assets_stand_in"] is True
    assert tokenizer.encode("<|image_pad|>") == [config["image_token_id"]]
    assert len(tokenizer) <= config["text_config"]["vocab_size"]
    assert tokenizer.tokenize("<image_gen> generate image") == [
        "<image_gen>",
        "Ġgenerate",
        "Ġimage",
    ]
    ids = tokenizer.encode("<|im_start|><image_gen>naïve 迷路")
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<image_gen>naïve 迷路"


def test_the_tower_can_be_resized(tmp_path):
    write_standin(tmp_path, vision={"hidden_size": 48, "deepstack_visual_indexes": [1]})
    weights = load_file(tmp_path / "bsq_encoder/model.safetensors")
    assert weights["blocks.3.attn.qkv.weight"].shape == (144, 48)
    assert "bsq_input_proj_list_1.norm.bias" not in weights
