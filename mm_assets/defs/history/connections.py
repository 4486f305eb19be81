"""Keeps Dagster's SQLite event log open while a build's events are written.

Dagster opens the log anew for each event, and so compiles its statements again and folds the
journal back into the database. That is most of an event's time. Each event is still committed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dagster as dg
from dagster._core.storage.event_log.sqlite import sqlite_event_log as sqlite


@contextmanager
def open_event_log(instance: dg.DagsterInstance) -> Iterator[None]:
    log: Any = instance.event_log_storage
    if type(log) is not sqlite.SqliteEventLogStorage:
        yield
        return
    engines: dict[str, Any] = {}
    options = {"timeout": sqlite.SQLITE_BUSY_TIMEOUT_SECONDS, "check_same_thread": False}

    @contextmanager
    def connect(shard: str) -> Iterator[Any]:
        if shard not in engines:
            with type(log)._connect(log, shard):  # Which makes the tables of a new one.
                address = log.conn_string_for_shard(shard)
                engines[shard] = sqlite.create_engine(address, connect_args=options)
                stack.callback(engines[shard].dispose)
        with log._db_lock, engines[shard].begin() as connection:
            yield connection

    with ExitStack() as stack:
        log._connect = connect  # type: ignore[method-assign]
        stack.callback(delattr, log, "_connect")
        yield
