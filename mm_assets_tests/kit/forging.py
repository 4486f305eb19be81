"""Puts features elsewhere, or others in their place, under digests and seals that all hold."""

from mm_assets.pipeline.executors import scheduling
from mm_assets.store.features import move, segment_files
from mm_assets.store.formats.segments import write_segment
from mm_assets.store.references import write_references
from mm_assets.store.store import Store


def with_references(edit):
    """What to patch, so that `edit(store, stage, references)` gives those that are recorded."""

    def faulty(store, stage, references):
        return write_references(store, stage, edit(store, stage, references))

    return scheduling, "write_references", faulty


def with_entries(output, edit):
    """The same, where `edit` gets the list of a partition's entries of that output, as bytes."""

    def rewritten(store, stage, references):
        if output not in references.kind.names:
            return references
        entries = [references.read(store, entry) for entry in range(len(references))]
        edited = edit([entry[output] for entry in entries])
        entries = [entry | {output: data} for entry, data in zip(entries, edited, strict=True)]
        by_key = dict(zip(references.key_list(), entries, strict=True))
        return write_segment(store, stage, references.kind, by_key, None)

    return with_references(rewritten)


def compact(location):
    """Joins all the encoder's segments and deletes them, as `gc` does to some."""
    store = Store(location)
    going = {file.name for file in segment_files(store, "encoded_cache")}
    move(store, "encoded_cache", going)
    for name in going:
        store.files.delete(name)
