"""Answers from cached features."""
