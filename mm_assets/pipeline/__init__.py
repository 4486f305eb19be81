"""One plain function for each asset, the key that identifies its work, and the plan."""
