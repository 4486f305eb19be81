"""Says which library a feature needs, where the reader lives beside a trainer's older ones."""

from functools import cache
from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version

from mm_assets.errors import SettingsError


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
