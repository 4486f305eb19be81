"""Where a store's files lie: a folder or a bucket, with its locks and local copies."""
