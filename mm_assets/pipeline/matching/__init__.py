"""Finding near-copies of pictures and of questions."""
