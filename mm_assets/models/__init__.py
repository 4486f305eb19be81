"""Kept so that `mm_assets.models.inputs` can still be imported."""
