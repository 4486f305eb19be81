"""A checkpoint's image processor, read from its config and never run."""

from collections.abc import Mapping
from typing import Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.errors import ModelError

RESAMPLING = {1: "lanczos", 2: "bilinear", 3: "bicubic"}
"""By Pillow's numbers."""


class ProcessorConfig:
    """`defaults` are those of the transformers class, for what a config leaves out."""

    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, Any]) -> None:
        self._checkpoint = checkpoint
        nested = checkpoint.optional_json("processor_config.json").get("image_processor")
        saved = nested or checkpoint.json("preprocessor_config.json")
        given = {name: value for name, value in saved.items() if value is not None}
        self._values = {"rescale_factor": 1 / 255, **defaults, **given}
        self.require("do_resize", self._values.get("do_resize", True), "true")

    def size(self, *names: str) -> int:
        """The first of these dotted names that is set, as a positive integer."""
        for name in names:
            outer, _, inner = name.partition(".")
            value = self._values.get(outer)
            if inner:
                value = value.get(inner) if isinstance(value, Mapping) else None
            if value is not None:
                break
        self.require(name, type(value) is int and value > 0, "a positive integer")
        return int(value)  # type: ignore[arg-type]

    def flag(self, name: str) -> bool:
        return bool(self._values[name])

    def pixels(self, *resamplings: str) -> dict[str, Any]:
        """How it normalises, and which of `resamplings` it resizes with."""
        method = RESAMPLING.get(self._values["resample"], "")
        self.require("resample", method in resamplings, " or ".join(resamplings))
        normalise = self._values.get("do_normalize", True)
        rescale = self._values["rescale_factor"] if self._values.get("do_rescale", True) else 1
        self.require("rescale_factor", isinstance(rescale, int | float), "a number")
        std = self._per_channel("image_std") if normalise else [1.0] * 3
        self.require("image_std", all(std), "other than zero")
        mean = self._per_channel("image_mean") if normalise else [0.0] * 3
        return {"mean": mean, "std": std, "rescale": float(rescale), "resample": method}

    def require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ModelError(
                f"The image processor of {self._checkpoint} needs {name} to be {wanted}. Use the "
                "preprocessor_config.json that was released with the model."
            )

    def _per_channel(self, name: str) -> list[float]:
        value = self._values[name]
        values = value if isinstance(value, list) else [value] * 3
        numbers = len(values) == 3 and all(isinstance(item, int | float) for item in values)
        self.require(name, numbers, "one number or three")
        return [float(item) for item in values]
