"""What makes any tower fast on a CPU with bfloat16."""
