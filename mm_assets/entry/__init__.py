"""`mm_assets.build`: the command's build, called from a script or a notebook."""

import os
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any, Literal

from mm_assets.entry.result import BuildResult
from mm_assets.errors import SettingsError

Rows = Iterable[Mapping[str, Any]]


def build(
    source: str | os.PathLike[str] | Rows | Mapping[str, Rows] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    store: str | os.PathLike[str] | None = None,
    until: Literal["tokenized_rows"] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> BuildResult:
    """Builds what is stale and publishes a release, as `mm-assets build` does.

    `source` is a path, a URL, a `datasets.Dataset`, `DatasetDict` or `IterableDataset`, any
    iterable of dicts, or a dict of such iterables by split. Rows from memory are copied into the
    store. With no source here or in `mm-assets.toml`, the store's last build is repeated.

    Every setting is a keyword, which outranks `mm-assets.toml` as a flag does. `until` stops short
    of encoding, and `quiet` prints nothing. Give the result to `open_cache`.
    """
    if find_spec("mm_assets.building") is None:
        raise SettingsError("This is the reader alone, which cannot build. Install mm-assets.")
    from mm_assets.entry.call import call

    places = {"model": model, "store": store}
    given = {name: place for name, place in places.items() if place is not None}
    return call(source, settings | given, until, quiet)
