"""The Dagster layer: thin assets, checks, resources, partitions and automation."""
