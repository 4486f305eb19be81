"""What holds rows outside a store's data: pages, memos, temporary files, Dagster's history."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from mm_assets.errors import StoreError
from mm_assets.pipeline.undecodable import all_notes, notes_of
from mm_assets.store.files.local import drafts
from mm_assets.store.purged import Purged, memos
from mm_assets.store.store import Store
from mm_assets.store.upgrade.pages import delete_pages, quoting_rejects, stored_pages

# Version 0.1 put a partition's first sample, as Markdown, in the memo and in each event.
_PREVIEW = re.compile(r'"Sample `[0-9a-f]{24}`: row (?:[^"\\]|\\.)*"')
_PREVIEW_START = re.compile(rb'"Sample `[0-9a-f]{24}`: row |data:image/jpeg;base64,')
# The message of a failed run may quote a path.
_QUOTED_NAME = re.compile(rb"""[/']((?:[^/\\'",]|\\u[0-9a-f]{4}){1,255})(?=[',])""")
_COLUMNS = (
    "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
)
_WAIT_SECONDS = 60


def tainted_scratch(store: Store, pages: list[Path], purged: Purged) -> list[str]:
    """With `pages`, which are known to be."""
    folder, quoting = store.files.local_folder, quoting_rejects(store)
    found = sorted({*pages, *quoting, *drafts(folder), *_tainted_history(store, purged)})
    return (
        [path.relative_to(folder).as_posix() for path in found]
        + [
            name
            for _, name, data in memos(store.files)
            if _PREVIEW_START.search(data) or purged.is_in_memo(data)
        ]
        + notes_of(all_notes(store), purged.pictures)
    )


def clear_scratch(store: Store, purged: Purged) -> None:
    """Of the memo only files' digests stay, which would take longest to find again."""
    delete_pages(stored_pages(store))
    for place, name, _ in memos(store.files):
        place.delete(name)
    for name in notes_of(all_notes(store), purged.pictures):
        store.files.delete(name)
    for database in {path.with_suffix(".db") for path in _tainted_history(store, purged)}:
        _clear_history(database, purged)


def _tainted_history(store: Store, purged: Purged) -> Iterator[Path]:
    for path in sorted((store.files.local_folder / "dagster").rglob("*.db*")):
        with suppress(FileNotFoundError, IsADirectoryError):
            data = path.read_bytes() if path.suffix in (".db", ".db-wal") else b""
            names = set(_QUOTED_NAME.findall(data)) if purged.names else ()
            texts = [name.decode(errors="replace") for name in names]
            if _PREVIEW_START.search(data) or purged.is_in(texts):
                yield path


def _clear_history(path: Path, purged: Purged) -> None:
    def cleared(text: str) -> str:
        return purged.without_names(_PREVIEW.sub('"Purged."', text))

    try:
        with closing(sqlite3.connect(path, _WAIT_SECONDS, isolation_level=None)) as database:
            database.create_function("cleared", 1, cleared)
            for table, column in database.execute(_COLUMNS).fetchall():
                database.execute(
                    f'UPDATE "{table}" SET "{column}" = cleared("{column}") WHERE CASE WHEN '
                    f"""typeof("{column}") = 'text' THEN "{column}" != cleared("{column}") END"""
                )
            # Old values would otherwise stay in free pages, and in the log.
            database.execute("VACUUM")
            if database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise sqlite3.OperationalError("it is in use")
    except sqlite3.Error as error:
        raise StoreError(
            f"The history in {path} cannot be cleared: {error}. Stop Dagster, or delete its "
            "folder, and purge again."
        ) from error
