"""Puts the demo's corpus and stand-in checkpoint beside a store's own files."""

import contextlib

from mm_assets.demo.corpus import write_corpus
from mm_assets.demo.standin import write_standin
from mm_assets.errors import StoreError
from mm_assets.store.disk import explained_disk_errors
from mm_assets.store.releases import release_ids
from mm_assets.store.store import Store


def demo_inputs(store: Store) -> dict[str, str]:
    """The settings that name them. They are made once, so a user's edits to them last."""
    folder = store.files.local_folder / "demo"
    if not folder.exists():
        if release_ids(store):
            raise StoreError(
                f"{store.location} holds releases of other data, and the demo would become its "
                "current one. Give the demo a store of its own with --store."
            )
        with explained_disk_errors(store.location), store.draft() as draft:
            write_corpus(draft)
            write_standin(draft / "model")
            # Fails only if another demo got there first, with the same bytes.
            with contextlib.suppress(OSError):
                draft.rename(folder)
    return {name: str(folder / name) for name in ("source", "overlay", "model")}
