"""Reading a source: shards, the overlay, references, validation and image decoding."""
