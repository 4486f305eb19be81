"""Reading a checkpoint's configs and weights, from a folder or the Hub."""
