"""Keys under which items and batches say what made their features."""

ENCODER = "encoder_contract"
"""Of an item: that contract, as JSON."""
ENCODERS = "encoder_contracts"
"""Of a batch: the distinct ones of its items."""
