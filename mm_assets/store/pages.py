"""The addresses of the pages that `mm-assets ui` renders from a store."""

import zlib
from contextlib import suppress
from urllib.parse import urlencode

from mm_assets.errors import MMAssetsError
from mm_assets.settings import Settings
from mm_assets.store.last_build import saved_settings
from mm_assets.store.store import Store

HOST = "127.0.0.1"
LAST_BUILD = "last-build"
"""In place of a release's id: what the last build made, whether or not it published that."""
BY_RECEIPT = "receipt"


def pages_port(store: Store) -> int:
    """Always the same, so that a link made before the server starts still opens."""
    return 20_000 + zlib.crc32(store.location.encode()) % 10_000


def release_url(store: Store, release: str | None, page: str = "") -> str:
    """`page` is a list such as `rejects` or `leaks`, `README.md` or `croissant.json`."""
    named = None
    with suppress(MMAssetsError):
        named = (saved_settings(store) or Settings()).pages_url
    root = (named or f"http://{HOST}:{pages_port(store)}").rstrip("/")
    return f"{root}/{release or LAST_BUILD}/{page}".rstrip("/")


def shard_url(store: Store, shard: str, page: str = "samples", receipt: str | None = None) -> str:
    """`shard` is a path, or a partition's key.

    With a `receipt`'s key, the page is of whichever release has that work when the link is opened.
    """
    release = receipt and f"{BY_RECEIPT}/{receipt}"
    return f"{release_url(store, release, page)}?{urlencode({'shard': shard})}"


def sample_url(store: Store, sample_id: str, release: str | None = None) -> str:
    """A rejected or left-out row has one too."""
    return release_url(store, release, f"rows/{sample_id}")
