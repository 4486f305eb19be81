"""Work on a whole store at once, with millions of made-up rows."""
