"""A source opened and validated as the stages do it, without a store."""

from mm_assets.io.digests import Memo
from mm_assets.settings import Settings
from mm_assets.sources.facts import Reject
from mm_assets.sources.source import Source
from mm_assets.sources.validation import validate_rows


def open_source(location, memo=None, **settings):
    return Source(Settings(source=str(location), **settings), Memo(memo))


def results(location, **settings):
    """Every row of every shard, accepted or rejected."""
    source = open_source(location, **settings)
    found = []
    for shard in source.shards():
        facts = source.inspect(shard.path)
        if overlay := source.overlay_for(facts):
            source.verify_overlay(facts, overlay)
        found += validate_rows(source, facts, overlay, Settings(**settings))
    return found


def reasons(found):
    return [result.reason if isinstance(result, Reject) else None for result in found]


def samples(found):
    """What the rows hold, apart from where they lie."""
    return [(row.question, row.trace, row.answer, row.images) for row in found]
