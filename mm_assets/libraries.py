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
def has_library(name: str, lowest: str) -> bool:
    found = _installed(name)
    return found is not None and Version(found).release >= Version(lowest).release


def require_library(name: str, lowest: str, feature: str) -> None:
    if not has_library(name, lowest):
        raise SettingsError(
            f"{feature} needs {name} {lowest} or later, and {_installed(name) or 'none'} is "
            f'installed. Run: pip install "{name}>={lowest}"'
        )


def _installed(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None
