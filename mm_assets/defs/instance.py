"""The Dagster instance of a store: `DAGSTER_HOME` if that is set, else a folder in the store."""

import os
from pathlib import Path

import dagster as dg

from mm_assets.errors import StoreError
from mm_assets.store.store import Store

_CONFIG = "telemetry:\n  enabled: false\nnux:\n  enabled: false\n"
# Capturing a step's output starts a `tail` process and takes the terminal from the progress bars.
_NO_CAPTURE = {
    "module": "dagster._core.storage.noop_compute_log_manager",
    "class": "NoOpComputeLogManager",
}


def dagster_home(store: Store) -> Path:
    if home := os.environ.get("DAGSTER_HOME"):
        return Path(home).expanduser()
    folder = store.files.local_folder / "dagster"
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "dagster.yaml").exists():
        (folder / "dagster.yaml").write_text(_CONFIG)
    return folder


def open_instance(store: Store) -> dg.DagsterInstance:
    overrides = {"compute_logs": _NO_CAPTURE, "telemetry": {"enabled": False}}
    home = dagster_home(store)
    try:
        return dg.DagsterInstance.local_temp(str(home), overrides)
    except OSError:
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
