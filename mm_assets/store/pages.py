"""The addresses of a store's reports and previews."""

import zlib
from contextlib import suppress

from mm_assets.errors import MMAssetsError
from mm_assets.settings import Settings
from mm_assets.store.last_build import saved_settings
from mm_assets.store.releases import REPORTS
from mm_assets.store.store import Store

HOST = "127.0.0.1"


def pages_port(store: Store) -> int:
    """Always the same, so that a link made before the server starts still opens."""
    return 20_000 + zlib.crc32(store.location.encode()) % 10_000


def page_url(store: Store, name: str) -> str:
    named = None
    with suppress(MMAssetsError):
        named = (saved_settings(store) or Settings()).pages_url
    root = named or f"http://{HOST}:{pages_port(store)}"
    return root.rstrip("/") + name.removeprefix(REPORTS)
