"""One file for each asset."""
