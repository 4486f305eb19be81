"""What a store holds of its rows outside its data: pages, memos, drafts and Dagster's history."""

import re
import shutil
import sqlite3
from collections.abc import Iterator, Set
from contextlib import closing, suppress
from pathlib import Path

from mm_assets.errors import StoreError
from mm_assets.store.files.local import TEMPORARY
from mm_assets.store.releases import REPORTS
from mm_assets.store.store import Store

_MEMO = "scratch/memo"
_ONLY_A_DIGEST = re.compile(rb'\["[0-9a-f]{64}", "[0-9a-f]{64}"\]')
# Version 0.1 put a partition's first sample, as Markdown, in the memo and in each event.
_PREVIEW = re.compile(r'"Sample `[0-9a-f]{24}`: row (?:[^"\\]|\\.)*"')
_PREVIEW_START = re.compile(rb'"Sample `[0-9a-f]{24}`: row |data:image/jpeg;base64,')
_TEXT_OF_A_REJECT = b'<dl class="pairs texts">'
_WAIT_SECONDS = 60


def tainted_scratch(store: Store, clean: Set[str]) -> list[str]:
    """`clean` are the ids of releases and the keys of receipts, for which pages are named."""
    folder = store.files.local_folder
    found = [
        path
        for path in _files(folder / REPORTS)
        if clean.isdisjoint(Path(part).stem for part in path.relative_to(folder).parts)
        or (path.suffix == ".html" and _TEXT_OF_A_REJECT in path.read_bytes())
    ]
    found += _files(folder / TEMPORARY)
    for path in [*_files(folder / _MEMO), *_history(store)]:
        with suppress(FileNotFoundError):
            data = path.read_bytes()
            if _PREVIEW_START.search(data):
                found.append(path)
    return [path.relative_to(folder).as_posix() for path in found]


def clear_scratch(store: Store) -> None:
    """Of the memo only files' digests stay, which would take longest to find again."""
    folder = store.files.local_folder
    if (folder / REPORTS).exists():
        shutil.rmtree(folder / REPORTS)
    for path in _files(folder / _MEMO):
        with suppress(FileNotFoundError):
            if not _ONLY_A_DIGEST.fullmatch(path.read_bytes()):
                path.unlink()
    for name, entry in store.files.list(_MEMO).items() if store.copy else ():
        if entry.size > 140 or not _ONLY_A_DIGEST.fullmatch(store.read(name) or b""):
            store.files.delete(name)
    marked = (path for path in _history(store) if _PREVIEW_START.search(path.read_bytes()))
    for database in {path.with_suffix(".db") for path in marked}:
        _clear_previews(database)


def _files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def _history(store: Store) -> list[Path]:
    files = _files(store.files.local_folder / "dagster")
    return [path for path in files if path.suffix in (".db", ".db-wal")]


def _clear_previews(path: Path) -> None:
    try:
        with closing(sqlite3.connect(path, _WAIT_SECONDS, isolation_level=None)) as database:
            database.create_function("cleared", 1, lambda text: _PREVIEW.sub('"Purged."', text))
            for table, column in list(_columns(database)):
                database.execute(
                    f'UPDATE "{table}" SET "{column}" = cleared("{column}") '
                    f"""WHERE typeof("{column}") = 'text' AND instr("{column}", '"Sample `')"""
                )
            # Old values would otherwise stay in free pages, and in the log.
            database.execute("VACUUM")
            if database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise sqlite3.OperationalError("it is in use")
    except sqlite3.Error as error:
        raise StoreError(
            f"The previews in {path} cannot be cleared: {error}. Stop Dagster, or delete its "
            "folder, and purge again."
        ) from error


def _columns(database: sqlite3.Connection) -> Iterator[tuple[str, str]]:
    yield from database.execute(
        "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
        "WHERE t.type = 'table'"
    )
