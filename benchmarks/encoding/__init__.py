"""Encoding against the plain way of doing it. `python -m benchmarks.encoding --help`."""
