"""Our own forward pass of the Qwen3-VL vision tower.

Beyond what `cpu/blocks.py` does for any tower, it fuses residuals and rotates by complex products.
Normalisation is folded into the patch weights, so patches stay uint8 up to the device, an eighth of
the processor's bytes. Position tables are cached by grid, since most datasets repeat a few sizes.
"""
