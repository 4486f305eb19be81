"""A whole build with a real SmolVLM, beside a plain script and `datasets.map`."""
