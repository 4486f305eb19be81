"""What a release records of each dataset: its weight, and whose it is."""

from contextlib import suppress
from functools import partial

from mm_assets.io.digests import Memo
from mm_assets.settings import Settings
from mm_assets.sources.source import Source
from mm_assets.store.description import Credit


def credit_of(settings: Settings, dataset: str, source: Source, memo: Memo) -> Credit:
    """A licence that the settings leave out comes from the dataset's card."""
    table = settings.datasets.get(dataset, {})
    given = {name: table[name] for name in Credit.model_fields if table.get(name, "") != ""}
    if "license" not in given:
        read, commit = partial(_licence, source), source.pinned().get("source")
        given["license"] = (memo.remember(["licence", commit], read) if commit else read()) or None
    return Credit(**given)


def _licence(source: Source) -> str:
    if (card := source.card()) is None:
        return ""
    import yaml

    opening, _, rest = card.decode("utf-8-sig", "replace").lstrip().partition("---")
    with suppress(yaml.YAMLError):
        data = None if opening else yaml.safe_load(rest.partition("\n---")[0])
        if isinstance(data, dict) and (named := data.get("license")):
            named = data.get("license_name", named) if named == "other" else named
            return ", ".join(map(str, named)) if isinstance(named, list) else str(named)
    return ""
