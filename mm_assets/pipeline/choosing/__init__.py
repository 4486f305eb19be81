"""Which samples the manifest lists, and in which split."""
