"""Files on a disk, in a bucket or on the Hub, their digests, and the retries."""
