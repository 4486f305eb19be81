"""Every model of transformers behind the family interface."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.weights import (
    FLOAT_TYPES,
    LazyWeights,
    WeightsDigest,
    digest_live_weights,
    digest_weights,
)
from mm_assets.encoders.family import Family
from mm_assets.encoders.interface import CODES, Encoder, Output
from mm_assets.encoders.qwen.geometry import QwenGeometry
from mm_assets.encoders.qwen.tower_config import TOWER_PREFIX
from mm_assets.encoders.tiles import TileGeometry
from mm_assets.encoders.transformers.geometry import ProcessorGeometry
from mm_assets.encoders.transformers.stock import PROCESSOR_SETTINGS, Stock
from mm_assets.io.digests import Memo
from mm_assets.settings.fields import Settings
from mm_assets.store.upgrade.contracts import WEIGHT_PREFIXES

if TYPE_CHECKING:
    import torch

ARITHMETIC: dict[str, type[TileGeometry | QwenGeometry]] = {
    "idefics3": TileGeometry,
    "qwen3_vl": QwenGeometry,
    "qwen3_vl_moe": QwenGeometry,
}
"""The model types whose sizes are known without running their processor."""


class AnyModel(Family):
    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, memo: Memo, run_processor: bool = False
    ) -> None:
        """`run_processor` passes over any arithmetic, as `cut = "tower"` does."""
        self._type = str(checkpoint.config.get("model_type"))
        own = None if run_processor or settings.cut == "tower" else ARITHMETIC.get(self._type)
        kind = own or ProcessorGeometry
        honours = (*kind.honours, "cut", "feature_dtype")
        super().__init__(checkpoint, settings, memo, honours, kind.defaults(checkpoint))
        if own:
            self.geometry = own(checkpoint, self.settings)
        else:
            self.geometry = ProcessorGeometry(checkpoint, self.settings, self.stock)
        self._prefix = WEIGHT_PREFIXES[self._type] if own else ""

    @cached_property
    def stock(self) -> Stock:
        options = self.settings.pick(*(n for n in PROCESSOR_SETTINGS if n in self.honours))
        return Stock(self.checkpoint, options, self.settings.cut, self.memo)

    def context(self) -> int | None:
        """A config.json may leave out what equals transformers' default."""

        def default() -> list[int | None]:
            text = self.stock.skeleton().config.get_text_config()
            return [getattr(text, "max_position_embeddings", None)]

        return super().context() or self.stock.remember("context", default)[0]

    @cached_property
    def outputs(self) -> Mapping[str, Output]:  # type: ignore[override]
        widths = self.stock.survey()["widths"]
        return {name: Output(self.settings.precision, (widths[name],)) for name in widths}

    def rows_for_position(self, output: str) -> float:
        return self.stock.survey()["rows"][output]

    def recipe(self) -> str:
        more = {"model_type": self._type, "outputs": list(self.outputs)}
        return json.dumps(self.stock.survey()["recipe"] | more)

    def tower_identity(self) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            from mm_assets.encoders.transformers.identity import tower_identity
            from mm_assets.encoders.transformers.loading import attempting

            with attempting(self.checkpoint, "reading its configs"):
                return tower_identity(self.stock.skeleton().config, in_full)

        in_full = not self.geometry.runs_processor
        return self.stock.remember(["tower", in_full], read)

    def tower_files(self) -> list[str]:
        return self.stock.remember("files", lambda: self.stock.skeleton().files())

    def tower_weights(self) -> Mapping[str, torch.Tensor]:
        import torch

        from mm_assets.encoders.transformers.parts import tower_weights

        model = self.stock.skeleton().load(getattr(torch, FLOAT_TYPES[self._stored_type]), "cpu")
        weights = tower_weights(model, self.settings.cut).items()
        return {n.removeprefix(self._prefix): one for n, one in weights if one.is_floating_point()}

    def weigh_tower(self) -> WeightsDigest:
        """Of the loaded weights, for the types whose stored ones transformers may rename."""
        if self._prefix:
            stored = self.stock.skeleton().stored().items()
            return digest_weights({name.removeprefix(self._prefix): one for name, one in stored})
        weights, dtype = self.tower_weights(), self._stored_type
        exact = digest_live_weights(weights, dtype)
        rounded = exact if dtype == "BF16" else digest_live_weights(weights, "BF16")
        return WeightsDigest(exact, rounded, [dtype])

    def weights_key(self) -> list[Any]:
        return ["loaded tower", self.settings.cut, self._prefix]

    def read_encoder(self, device: str, precision: str) -> Encoder:
        if isinstance(self.geometry, QwenGeometry):
            from mm_assets.encoders.qwen.encoder import Qwen3VLEncoder

            trunk = self.geometry.trunk
            shapes = trunk.tensor_shapes() | trunk.merger_shapes(*self.outputs[CODES].shape)
            weights = LazyWeights(self.checkpoint.checked_tensors("", TOWER_PREFIX, shapes))
            return Qwen3VLEncoder(trunk, weights, self.geometry.pixels, device, precision)
        import torch

        from mm_assets.encoders.transformers.encoder import AnyEncoder

        dtype, recipe = getattr(torch, precision), self.stock.survey()["recipe"]
        model = self.stock.skeleton().load(dtype, device)
        return AnyEncoder(model, self.stock.processing(), recipe.get("projectors"), dtype, device)

    @cached_property
    def _stored_type(self) -> str:
        """float32, if the tower has several."""
        types = {one.dtype for one in self.stock.skeleton().stored().values()} & FLOAT_TYPES.keys()
        return types.pop() if len(types) == 1 else "F32"
