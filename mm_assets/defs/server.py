"""Dagster's webserver and daemon on one store, as a process group that ends with its owner."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mm_assets.errors import MMAssetsError, SettingsError
from mm_assets.settings.resolution import UI_VARIABLE, WORKSPACE, find_file
from mm_assets.store.last_build import LAST_ATTEMPT, LAST_BUILD
from mm_assets.store.pages import HOST
from mm_assets.store.store import Store

_LOOK_SECONDS, _RELOAD_SECONDS = 3.0, 120.0
_RELOAD = json.dumps({"query": "mutation { reloadWorkspace { __typename } }"})
_GRACE_SECONDS = 20.0
_POLL_SECONDS = 0.2
_LOG_LINES = 15


def require_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise SettingsError(f"Port {port} cannot be used: {cause}. Pass another --port.") from None


def serve(
    store: Store,
    home: Path,
    options: Mapping[str, Any],
    port: int,
    on_ready: Callable[[Path], None],
) -> None:
    """Until `KeyboardInterrupt`. `options` are settings, and `on_ready` is given the log file."""
    log = store.files.local_folder / "scratch" / f"ui-{port}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with _dagster_dev(store, home, options, port, log) as process:
        while process.poll() is None and not _answers(port):
            time.sleep(_POLL_SECONDS)
        if process.poll() is None:
            on_ready(log)
            _follow_settings(store, port, process)
    ending = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
    raise MMAssetsError("\n".join([*ending, f"Dagster stopped by itself. Its log is {log}."]))


def _follow_settings(store: Store, port: int, process: subprocess.Popen) -> None:
    """Loads the code location again when they change, since its launchpad and times show them."""

    def files() -> list[object]:
        file = find_file()
        return [*map(store.read, (LAST_BUILD, LAST_ATTEMPT)), file and file.read_bytes()]

    loaded = None
    while process.poll() is None:
        with contextlib.suppress(OSError, MMAssetsError):
            if (now := files()) != (loaded := loaded or now) and not store.files.lock_holder():
                connection = http.client.HTTPConnection(HOST, port, timeout=_RELOAD_SECONDS)
                with contextlib.closing(connection):
                    connection.request(
                        "POST", "/graphql", _RELOAD, {"Content-Type": "application/json"}
                    )
                    connection.getresponse().read()
                loaded = now
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_LOOK_SECONDS)


@contextlib.contextmanager
def _dagster_dev(
    store: Store, home: Path, given: Mapping[str, Any], port: int, log: Path
) -> Iterator[subprocess.Popen]:
    environment = {
        **os.environ,
        "DAGSTER_HOME": str(home.absolute()),
        UI_VARIABLE: json.dumps(given),
        "DAGSTER_DISABLE_TELEMETRY": "1",
        "MM_ASSETS_STORE": store.location,
    }
    (workspace := log.with_suffix(".yaml")).write_text(WORKSPACE)
    options = ["--host", HOST, "--port", str(port), "--workspace", str(workspace)]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "dagster", "dev", *options],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            _end_group(process)


def _end_group(process: subprocess.Popen) -> None:
    """As Ctrl-C in its own terminal would, so that runs record their end. A second one kills."""
    deadline = time.monotonic() + _GRACE_SECONDS
    # The group is gone when it cannot be signalled; macOS says so with a PermissionError.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        try:
            os.killpg(process.pid, signal.SIGINT)
            while time.monotonic() < deadline:
                process.poll()
                os.killpg(process.pid, 0)
                time.sleep(_POLL_SECONDS)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _answers(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0
