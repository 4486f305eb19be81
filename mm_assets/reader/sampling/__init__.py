"""Batches under a token budget, shared among ranks and resumable."""
