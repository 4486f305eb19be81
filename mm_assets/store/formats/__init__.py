"""The files of a partition: tables, tokens and packs of features."""
