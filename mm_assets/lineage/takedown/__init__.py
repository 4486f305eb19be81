"""Excluding content, finding where it lies, and purging it."""
