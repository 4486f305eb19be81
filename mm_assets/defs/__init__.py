"""The Dagster layer: thin assets, checks, resources, partitions and automation."""

import warnings

import dagster as dg

# Users cannot act on these, and the tests pin the behaviour that we rely on.
warnings.filterwarnings(
    "ignore", message=".*`(backfill_policy|BackfillPolicy)`", category=dg.BetaWarning
)
