"""What the families built on Qwen3-VL share: geometry, rendering and the vision tower."""
