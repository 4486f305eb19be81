"""A source opened and validated as the stages do it, without a store."""

from unittest.mock import patch

from mm_assets.io import local
from mm_assets.io.digests import Memo, stamp
from mm_assets.settings import Settings
from mm_assets.sources.source import Source
from mm_assets.sources.validation import Reject, validate_rows


def open_source(location, memo=None, **settings):
    return Source(Settings(source=str(location), **settings), Memo(memo))


def partitions(source):
    keys = (key for shard in source.shards() for key in source.partition_keys(shard.path))
    return list(map(source.inspect, keys))


# The source is opened anew and remembers nothing, so no stamp need wait for the clock.
@patch.object(local, "settled_stamp", stamp)
def results(location, **settings):
    """Every row of every shard, accepted or rejected."""
    source = open_source(location, **settings)
    found = []
    for facts in partitions(source):
        if overlay := source.overlay_for(facts):
            source.verify_overlay(facts, overlay)
        found += validate_rows(source.rows(facts, overlay), facts, Settings(**settings))
    return found


def reasons(found):
    return [result.reason if isinstance(result, Reject) else None for result in found]


def samples(found):
    """What the rows hold, apart from where they lie."""
    return [(row.conversation.messages, row.conversation.media) for row in found]


def spoken(found):
    """Each row as (role, part, ...) for each turn, or as its reason for rejection."""
    return [
        row.reason
        if isinstance(row, Reject)
        else [(message.role, *message.parts) for message in row.conversation.messages]
        for row in found
    ]


def answered(count):
    """`spoken`, of `corpus.questions`."""
    return [[("user", f"Question {n}?"), ("assistant", f"Answer {n}.")] for n in range(count)]
