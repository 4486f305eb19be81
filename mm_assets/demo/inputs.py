"""Puts the demo's corpus and stand-in checkpoint beside a store's own files."""

import contextlib

from mm_assets.demo.corpus import write_corpus
from mm_assets.demo.standin import write_standin
from mm_assets.errors import StoreError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.settings import Settings
from mm_assets.store.last_build import saved_settings
from mm_assets.store.releases import readable_current
from mm_assets.store.store import Store


def _names_other_data(settings: Settings) -> bool:
    sources = [settings.source, *(one.get("source") for one in settings.datasets.values())]
    return any(source and not source.endswith("/demo/source") for source in sources)


def demo_inputs(store: Store) -> dict[str, str]:
    """The settings that name them. They are made once, so a user's edits to them last."""
    folder = store.files.local_folder / "demo"
    last, current = saved_settings(store), readable_current(store)
    builds = [last, current[1].as_settings(store.location) if current else None]
    if any(_names_other_data(one) for one in builds if one):
        raise StoreError(
            f"{store.location} holds other data, which the demo would displace. "
            "Give the demo a store of its own with --store."
        )
    if not folder.exists():
        with explained_disk_errors(store.location), store.temporary() as draft:
            if store.damage or not store.exists():
                store.mark()
            write_corpus(draft)
            write_standin(draft / "model")
            # Fails only if another demo got there first, with the same bytes.
            with contextlib.suppress(OSError):
                draft.rename(folder)
    return {name: str(folder / name) for name in ("source", "overlay", "model")}
