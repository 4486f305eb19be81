"""Rows that are given to `build` from memory.

a Dataset, or any dicts ─ splits.py ─> dicts ─ values.py ─> PackedRow ─ shards.py ─> Parquet

The store keeps that Parquet, and `folder.py` reads it as a source.
"""
