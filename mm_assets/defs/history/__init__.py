"""Dagster's events, made from what the store holds."""
