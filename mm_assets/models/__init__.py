"""Checkpoints, their contracts, and one folder for each model family."""
