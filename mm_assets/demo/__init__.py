"""The sample corpus and the stand-in checkpoint."""
