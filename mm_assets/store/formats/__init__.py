"""The files of a partition, and the segments that hold its features.

Tables are Parquet, with the schemas in `tables`:

    rows            accepted rows: ids, the conversation as JSON, and what is known of its media
    samples         ids, lengths, feature keys and metadata
    requests        each distinct request for features, sorted by key
    overlaps        rows that repeat an evaluation row, and that row's place
    row_rejects, token_rejects, purged      rows that are no samples, with the reason

The rest is safetensors. `tokens` has every sample's ids and labels, end to end. An *entry* is all
that a model gives for one request, or for one sample if the model is a teacher or a reference.

    SHA.safetensors           a segment. `keys` is uint8 (entries, 32). `starts` is int64
                              (entries + 1, outputs), and `checksums` int64 (entries, outputs), with
                              outputs in the order of their names. `outputs.NAME` has all rows.
    SHA.entries.safetensors   a partition's `keys`, and the `rows` and `checksums` of each output
    SHA.places.safetensors    for each of those, the segment (`numbers`) and the byte (`offsets`)

A release's id covers the table of entries and not the places, so `gc` may move entries. The id thus
knows features only by their CRC-32, which tells accidents apart and is no proof against forgery.

A new image adds one entry, but its partition's tables and tokens are written again, at about 2.6 kB
for a short row.
"""
