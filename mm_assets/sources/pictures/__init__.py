"""Finding the picture files that rows name, and decoding pictures."""
