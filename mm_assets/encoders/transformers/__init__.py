"""Any model in transformers, through the checkpoint's own processor and tower."""
