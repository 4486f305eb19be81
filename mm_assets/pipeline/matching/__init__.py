"""Finding near-copies of pictures, of clips and of questions."""
