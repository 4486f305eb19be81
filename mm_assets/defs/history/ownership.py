"""Which store an instance's assets show. No store may write to another's history."""

from pathlib import Path

import dagster as dg

from mm_assets.defs.namespace import Namespace
from mm_assets.errors import StoreError
from mm_assets.store.marker import NotAStore
from mm_assets.store.releases import release_ids
from mm_assets.store.store import Store

# Dynamic partitions are the one list that Dagster's public interface lets a project keep.
_OWNERS = "mm_assets_stores"


class Taken(StoreError):
    """Another store's history has these asset keys."""


def namespace_of(instance: dg.DagsterInstance, store: Store) -> Namespace:
    """For the command line, which knows no prefix."""
    prefixes = (prefix for prefix, place in _owners(instance).items() if place == store.location)
    return Namespace(max(prefixes, default="") or None)


def claim(instance: dg.DagsterInstance, namespace: Namespace, store: Store) -> None:
    prefix = namespace.prefix or ""
    if (owner := _owners(instance).get(prefix)) == store.location:
        return
    event = instance.get_latest_materialization_event(namespace.key("cache_release"))
    made = event.asset_materialization if event else None
    shown = {name: value.value for name, value in made.metadata.items()} if made else {}
    other = owner or shown.get("store")
    # A store's own history is copied and moved with it.
    is_own = (
        Path(instance.root_directory).resolve().is_relative_to(store.files.local_folder.resolve())
    )
    if other not in (None, store.location) and not is_own:
        moved = not shown or shown.get("release") in release_ids(store)
        if _is_store(str(other)) or not moved:
            asset = namespace.key("cache_release").to_user_string()
            raise Taken(
                f"This Dagster instance's {asset} shows the store {other}. Give {store.location} a "
                "prefix of its own in cache_definitions; or, if the other store is gone, wipe that "
                "asset."
            )
    if owner:
        instance.delete_dynamic_partition(_OWNERS, f"{prefix}={owner}")
    instance.add_dynamic_partitions(_OWNERS, [f"{prefix}={store.location}"])


def _is_store(location: str) -> bool:
    try:
        return Store(location).exists()
    except NotAStore:
        return False


def _owners(instance: dg.DagsterInstance) -> dict[str, str]:
    return dict(key.split("=", 1) for key in instance.get_dynamic_partitions(_OWNERS))
