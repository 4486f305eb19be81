"""The shape of a Qwen3-VL vision tower, read from a checkpoint's config. No torch."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from mm_assets.errors import ModelError

Shapes = dict[str, tuple[int, ...]]

TOWER_PREFIX = "model.visual."

_GELU_APPROXIMATIONS = {"gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "gelu": "none"}


@dataclass(frozen=True)
class TowerConfig:
    """The trunk alone. The sizes of the heads on top of it are those of their weights."""

    # A config may leave out what equals transformers' default, so these must equal theirs.
    depth: int = 27
    hidden_size: int = 1152
    intermediate_size: int = 4304
    num_heads: int = 16
    in_channels: int = 3
    patch_size: int = 16
    spatial_merge_size: int = 2
    temporal_patch_size: int = 2
    num_position_embeddings: int = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)
    hidden_act: str = "gelu_pytorch_tanh"
    rope_theta: float = 10_000.0

    @classmethod
    def from_vision_config(cls, vision: Mapping[str, Any]) -> Self:
        vision = {**asdict(cls()), **vision}
        sizes = {one.name: positive(vision, one.name) for one in fields(cls) if one.type is int}
        taps, activation = vision["deepstack_visual_indexes"], vision["hidden_act"]
        _require(
            isinstance(taps, list | tuple)
            and all(type(tap) is int and 0 <= tap < sizes["depth"] for tap in taps)
            and list(taps) == sorted(set(taps)),
            "deepstack_visual_indexes",
            taps,
            f"a rising list of block numbers below {sizes['depth']}",
        )
        known = list(_GELU_APPROXIMATIONS)
        _require(activation in known, "hidden_act", activation, f"one of {', '.join(known)}")
        _require(sizes["in_channels"] == 3, "in_channels", sizes["in_channels"], "3")
        width, entries = sizes["hidden_size"], sizes["num_position_embeddings"]
        _require(
            width % (4 * sizes["num_heads"]) == 0, "hidden_size", width, "a multiple of 4 num_heads"
        )
        _require(
            math.isqrt(entries) ** 2 == entries, "num_position_embeddings", entries, "a square"
        )
        return cls(
            **sizes,
            deepstack_visual_indexes=tuple(taps),
            hidden_act=activation,
            rope_theta=_rope_theta(vision),
        )

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def gelu_approximation(self) -> str:
        return _GELU_APPROXIMATIONS[self.hidden_act]

    def identity(self) -> dict[str, Any]:
        return asdict(self) | {"deepstack_visual_indexes": list(self.deepstack_visual_indexes)}

    def tensor_shapes(self) -> Shapes:
        width, side = self.hidden_size, self.patch_size
        shapes: Shapes = {
            "patch_embed.proj.weight": (width, 3, self.temporal_patch_size, side, side),
            "patch_embed.proj.bias": (width,),
            "pos_embed.weight": (self.num_position_embeddings, width),
        }
        for block in (f"blocks.{number}" for number in range(self.depth)):
            shapes |= _layer(f"{block}.norm1", width)
            shapes |= _layer(f"{block}.attn.qkv", 3 * width, width)
            shapes |= _layer(f"{block}.attn.proj", width, width)
            shapes |= _layer(f"{block}.norm2", width)
            shapes |= _layer(f"{block}.mlp.linear_fc1", self.intermediate_size, width)
            shapes |= _layer(f"{block}.mlp.linear_fc2", width, self.intermediate_size)
        return shapes

    def merger_shapes(self, out: int) -> Shapes:
        """The last merger normalises each patch; the others, the patches of a position together."""
        merged = self.hidden_size * self.spatial_merge_size**2
        shapes = projection_shapes("merger", self.hidden_size, merged, merged, out)
        for tap in range(len(self.deepstack_visual_indexes)):
            shapes |= projection_shapes(f"deepstack_merger_list.{tap}", merged, merged, merged, out)
        return shapes


def vision_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(config.get("vision_config"), Mapping):
        raise ModelError("config.json has no vision_config. Give the checkpoint of a whole model.")
    return config["vision_config"]


def positive(vision: Mapping[str, Any], name: str) -> int:
    size: Any = vision.get(name)
    _require(type(size) is int and size > 0, name, size, "a positive integer")
    return size


def projection_shapes(name: str, norm: int, inner: int, hidden: int, out: int) -> Shapes:
    """A head or a merger: a LayerNorm over `norm` values, then `inner` to `hidden` to `out`."""
    return (
        _layer(f"{name}.norm", norm)
        | _layer(f"{name}.linear_fc1", hidden, inner)
        | _layer(f"{name}.linear_fc2", out, hidden)
    )


def _layer(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _rope_theta(vision: Mapping[str, Any]) -> float:
    rope = vision.get("rope_parameters") or vision.get("rope_scaling") or {}
    _require(
        isinstance(rope, Mapping) and rope.get("rope_type", "axial") in ("axial", "default"),
        "rope_parameters",
        rope,
        "plain axial rotation",
    )
    theta = rope.get("rope_theta", vision["rope_theta"])
    _require(type(theta) in (int, float) and theta > 0, "rope_theta", theta, "a positive number")
    return float(theta)


def _require(holds: bool, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise ModelError(
            f"The vision tower in config.json has {name} = {value!r}, and the encoder needs "
            f"{wanted}. Choose a checkpoint with a standard Qwen3-VL tower."
        )
