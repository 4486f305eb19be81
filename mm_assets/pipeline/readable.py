"""Holds the settings `columns` and `layout` to the files that they are for."""

from difflib import get_close_matches

from mm_assets.errors import SettingsError, ShardError
from mm_assets.pipeline.inputs import Inputs
from mm_assets.sources.layouts.base import plain_name


def require_readable(inputs: Inputs, dataset: str) -> None:
    """Looks at shards until one can be read, and each field that `columns` names has been seen.

    A file that lacks a named field is read by the usual names, since files may differ. So a
    misspelt name would go unnoticed, and another field would be taught in its place.
    """
    settings = inputs.settings.of(dataset)
    given = [name for name, value in settings.pick("columns", "layout").items() if value]
    unseen = {plain_name(name): name for name in settings.columns.values()}
    fields, failures = set[str](), []
    for shard in (one for one in inputs.listed_shards if given and one.dataset == dataset):
        try:
            fields.update(inputs.source.inspect(shard.path).columns)
        except ShardError as error:
            failures.append(error)
            continue
        for field in fields:
            unseen.pop(plain_name(field), None)
        if fields and not unseen:
            return
    if failures and not fields:
        raise ShardError(f"No shard can be read under the setting {given[0]}. {failures[0]}")
    if fields and not failures:  # A shard that fails may have the field, and says why it fails.
        name = unseen[min(unseen)]
        nearest = get_close_matches(name, fields, n=1, cutoff=0)[0]
        raise SettingsError(
            f"Setting columns names the field {name!r}, which no row has. The nearest field is "
            f"{nearest!r}. Correct the name, or leave it out."
        )
