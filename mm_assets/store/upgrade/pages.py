"""The reports, cards and previews that earlier versions kept in a store.

They hold users' text and pictures, so `purge` and `gc` must still find them.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mm_assets.store.store import Store

_FOLDER = Path("scratch/reports")
_PAGE = re.compile(
    r"(?P<release>[0-9a-f]{16})(\.html|/README\.md|/croissant\.json)"
    r"|previews/(?P<receipt>[0-9a-f]{64})/(index\.html|rejects\.html|shows\.json|\d+\.jpg)"
)
_TEXT_OF_A_REJECT = b'<dl class="pairs texts">'


def stored_pages(store: Store) -> dict[Path, str]:
    """Each with the release or the receipt that it is of."""
    folder = store.files.local_folder / _FOLDER
    found = ((p, _PAGE.fullmatch(p.relative_to(folder).as_posix())) for p in folder.rglob("*"))
    return {path: name["release"] or name["receipt"] for path, name in found if name}


def quoting_rejects(store: Store) -> list[Path]:
    """Nothing tells whose text these hold."""
    reports = (path for path in stored_pages(store) if path.suffix == ".html")
    return [path for path in reports if _TEXT_OF_A_REJECT in path.read_bytes()]


def delete_pages(pages: Iterable[Path]) -> None:
    for path in pages:
        path.unlink(missing_ok=True)
        if path.parent.name != _FOLDER.name:
            with suppress(OSError):
                path.parent.rmdir()
