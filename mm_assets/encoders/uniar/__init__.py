"""UniAR: Qwen3-VL with a binary quantiser in its tower, and a marker before generated images."""
