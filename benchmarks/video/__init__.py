"""Whole builds of clips in which no tower takes time, beside `datasets.map` on the same cores."""
