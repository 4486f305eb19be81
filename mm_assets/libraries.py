"""Large libraries: which version a feature needs, and importing them quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version

from mm_assets.errors import SettingsError

_MANY_OBJECTS = 50_000


@contextmanager
def importing() -> Iterator[None]:
    """Otherwise Python spends a tenth of the time in searching the new modules for cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()  # They now count as old, and are seldom searched.
        if was_enabled:
            gc.enable()


@cache
def require_library(name: str, lowest: str, feature: str) -> None:
    try:
        found = version(name)
    except PackageNotFoundError:
        found = None
    if found is None or Version(found).release < Version(lowest).release:
        raise SettingsError(
            f"{feature} needs {name} {lowest} or later, and {found or 'none'} is installed. Run: "
            f'pip install "{name}>={lowest}"'
        )
