"""Pixel recipes: working them out from a size, and applying them."""
