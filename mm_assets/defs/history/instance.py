"""A store's Dagster instance: `DAGSTER_HOME`, or else its own. None may write to another's."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import dagster as dg

from mm_assets.defs.namespace import Namespace
from mm_assets.errors import StoreError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.store.marker import NotAStore
from mm_assets.store.releases import release_ids
from mm_assets.store.store import Store

_CONFIG = "telemetry:\n  enabled: false\nnux:\n  enabled: false\n"
# Capturing a step's output starts a `tail` process and takes the terminal from the progress bars.
_NO_CAPTURE = {
    "module": "dagster._core.storage.noop_compute_log_manager",
    "class": "NoOpComputeLogManager",
}
# Dynamic partitions are the one list that Dagster's public interface lets a project keep.
_OWNERS = "mm_assets_stores"


class Taken(StoreError):
    """Another store's history has these asset keys."""


def dagster_home(store: Store, note: Callable[[str], None] = print) -> Path:
    """A shared instance whose asset keys are another store's is left alone."""
    if home := os.environ.get("DAGSTER_HOME"):
        with _open(Path(home).expanduser()) as instance:
            try:
                claim(instance, namespace_of(instance, store), store)
                return Path(home).expanduser()
            except Taken as taken:
                note(f"{taken} Meanwhile it keeps a history of its own.")
    folder = store.files.local_folder / "dagster"
    if not folder.exists():
        # Made aside, so that a crash or a full disk leaves no half-made database behind.
        with store.temporary() as temporary:
            temporary.mkdir()
            _open(temporary).dispose()
            with suppress(OSError):  # Another process was first.
                temporary.rename(folder)
    if not (folder / "dagster.yaml").exists():  # `dagster dev` makes the folder without one.
        with store.temporary() as temporary:
            temporary.write_text(_CONFIG)
            temporary.replace(folder / "dagster.yaml")
    return folder


def open_instance(store: Store, note: Callable[[str], None] = print) -> dg.DagsterInstance:
    return _open(dagster_home(store, note))


def _open(home: Path) -> dg.DagsterInstance:
    overrides = {"compute_logs": _NO_CAPTURE, "telemetry": {"enabled": False}}
    try:
        with explained_disk_errors(str(home)):
            return dg.DagsterInstance.local_temp(str(home), overrides)
    except (OSError, StoreError):
        raise
    except Exception as error:  # Each kind of storage raises its own, and none of it is our code.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        way_out = (
            "Check its dagster.yaml, and that its database is up; a PostgreSQL one needs "
            "mm-assets[postgres] and the scheme postgresql+psycopg2"
            if os.environ.get("DAGSTER_HOME")
            else "Delete that folder: it holds only the history of runs"
        )
        raise StoreError(f"Dagster cannot open {home}: {cause}. {way_out}.") from error


def namespace_of(instance: dg.DagsterInstance, store: Store) -> Namespace:
    """For the command line, which knows no prefix."""
    prefixes = (prefix for prefix, place in _owners(instance).items() if place == store.location)
    return Namespace(max(prefixes, default="") or None)


def claim(instance: dg.DagsterInstance, namespace: Namespace, store: Store) -> None:
    prefix = namespace.prefix or ""
    if (owner := _owners(instance).get(prefix)) == store.location:
        return
    shown = namespace.shown(instance, "cache_release")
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
