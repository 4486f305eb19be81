"""Handing features to a model, and making sure that it takes them."""
