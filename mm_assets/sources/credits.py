"""What a release records of each dataset: its weight, and whose it is."""

from contextlib import suppress
from functools import partial

from mm_assets.errors import SourceError
from mm_assets.io.digests import Memo
from mm_assets.io.folder import Folder
from mm_assets.io.hub import HubFolder
from mm_assets.settings import Settings
from mm_assets.sources.dataset import Dataset
from mm_assets.store.description import Credit


def credit_of(settings: Settings, name: str, dataset: Dataset, memo: Memo) -> Credit:
    """A licence that the settings leave out comes from the README.md; on the Hub, the top one."""
    table = settings.datasets.get(name, {})
    given = {key: table[key] for key in Credit.model_fields if table.get(key, "") != ""}
    if "license" in given:
        return Credit(**given)
    if commit := dataset.pinned().get("source"):
        repository = HubFolder("/".join(commit.split("/")[:5]), memo)
        licence = memo.remember(["licence", commit], partial(_licence, repository))
    else:
        licence = _licence(dataset.folder)
    return Credit(**given, license=licence or None)


def _licence(folder: Folder) -> str:
    try:
        if folder.only_file or not (state := folder.entry("README.md")) or not state.size:
            return ""
        card = folder.read("README.md", 0, state.size)
    except OSError as error:
        raise SourceError(f"The card of {folder.location} cannot be read: {error}.") from error
    import yaml

    opening, _, rest = card.decode("utf-8-sig", "replace").lstrip().partition("---")
    with suppress(yaml.YAMLError):
        data = None if opening else yaml.safe_load(rest.partition("\n---")[0])
        if isinstance(data, dict) and (named := data.get("license")):
            named = data.get("license_name", named) if named == "other" else named
            return ", ".join(map(str, named)) if isinstance(named, list) else str(named)
    return ""
