"""Whole builds in which no tower takes time, beside `datasets.map` on the same cores."""
