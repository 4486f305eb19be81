"""Opening a Dagster instance, and starting a run or the UI on it."""
