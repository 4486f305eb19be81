"""An earlier home of two public names."""

from mm_assets.training.inputs import freeze_tower, model_inputs

__all__ = ["freeze_tower", "model_inputs"]
