"""Qwen3-VL: continuous features, with the DeepStack maps as extras."""
