"""Our own forward pass of the Qwen3-VL vision tower."""
