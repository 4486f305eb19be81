"""`with_cache`: transformers' and TRL's trainers, fed from a cache."""
