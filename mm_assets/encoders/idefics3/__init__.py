"""Idefics3 and SmolVLM: continuous features of square tiles."""
