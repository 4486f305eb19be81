"""The Dagster instance of a store: `DAGSTER_HOME` if that is set, else a folder in the store."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import dagster as dg

from mm_assets.defs.history.ownership import Taken, claim, namespace_of
from mm_assets.errors import StoreError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.store.store import Store

_CONFIG = "telemetry:\n  enabled: false\nnux:\n  enabled: false\n"
# Capturing a step's output starts a `tail` process and takes the terminal from the progress bars.
_NO_CAPTURE = {
    "module": "dagster._core.storage.noop_compute_log_manager",
    "class": "NoOpComputeLogManager",
}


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
    if not (folder / "dagster.yaml").exists():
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
