"""Encoding against the plain way of doing it. `python -m benchmarks.encoding --help`.

- The tower has UniAR's released size: 27 blocks, width 1152, four quantiser heads of width 8192.
- Towers run in turns after a warm-up, on pictures spread evenly by size. Only matrix products count
  as FLOPs. The peak is the median for square bfloat16 products of side 2048, sampled between them.
- Pixel rates are the best of three rounds over every picture.
- A build takes evenly spread rows as one shard. It is a fresh process, timed once from an empty
  store, so starting Dagster, validating and hashing the weights are a visible share.
- The growing shard has distinct pictures, in row groups of 50.

A run needs about 3 GB of temporary disk.
"""
