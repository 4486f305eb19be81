"""Handing a cache to a model: transformers' inputs, BAGEL and NaFlex."""
