"""Applying a geometry's steps to a decoded picture."""
