import json

import pytest
from transformers import Qwen3VLVisionConfig

from mm_assets.encoders.qwen.tower_config import TowerConfig
from mm_assets.errors import ModelError
from mm_assets_tests.kit.towers import reference


def test_what_a_config_leaves_out_is_transformers_default():
    spelled_out = TowerConfig.from_vision_config(Qwen3VLVisionConfig().to_dict())
    assert TowerConfig.from_vision_config({}) == spelled_out


def test_shapes_are_those_of_transformers_without_the_mergers():
    state = reference().model.state_dict()
    trunk = {name: tuple(value.shape) for name, value in state.items() if "merger" not in name}
    assert reference().config.tensor_shapes() == trunk


def test_identity_is_plain_json_and_ignores_what_changes_no_output():
    identity = TowerConfig.from_vision_config({}).identity()
    assert json.loads(json.dumps(identity)) == identity
    assert TowerConfig.from_vision_config({"initializer_range": 1}).identity() == identity
    assert TowerConfig.from_vision_config({"rope_theta": 500}).identity() != identity


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("depth", "27"),
        ("num_heads", 0),
        ("patch_size", [16, 16]),
        ("in_channels", 4),
        ("hidden_size", 1120),
        ("hidden_act", "silu"),
        ("hidden_act", ["gelu"]),
        ("num_position_embeddings", 2300),
        ("deepstack_visual_indexes", [27]),
        ("deepstack_visual_indexes", [16, 8]),
        ("deepstack_visual_indexes", None),
        ("rope_parameters", {"rope_type": "yarn"}),
        ("rope_theta", -1),
    ],
)
def test_an_unsupported_value_is_refused_by_name(name, value):
    with pytest.raises(ModelError, match=f"has {name} = "):
        TowerConfig.from_vision_config({name: value})
