"""Serves a store's reports and previews, and nothing else, on loopback."""

import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from mm_assets.errors import MMAssetsError
from mm_assets.report.card import write_card
from mm_assets.report.page import write_release_report
from mm_assets.store.pages import HOST, pages_port
from mm_assets.store.releases import REPORTS, card_folder
from mm_assets.store.store import Store


class _Pages(StaticFiles):
    def __init__(self, store: Store) -> None:
        self._store, self._folder = store, store.files.local_folder / REPORTS
        self._writing = threading.Lock()
        self._folder.mkdir(parents=True, exist_ok=True)
        super().__init__(directory=self._folder)

    async def get_response(self, path: str, scope: Scope) -> Response:
        await run_in_threadpool(self._restore, path)
        response = await super().get_response(path, scope)
        response.headers.update({"cache-control": "no-store", "x-content-type-options": "nosniff"})
        if path.endswith(".md"):
            response.headers["content-type"] = "text/plain; charset=utf-8"
        return response

    def _restore(self, path: str) -> None:
        """A release that was built elsewhere, or has been purged, has no pages yet."""
        if found := re.fullmatch(r"([0-9a-f]{16})(\.html|/README\.md|/croissant\.json)", path):
            with self._writing, suppress(MMAssetsError):
                if (self._folder / path).exists():
                    return
                if found[2] == ".html":
                    write_release_report(self._store, found[1])
                else:
                    write_card(
                        self._store,
                        found[1],
                        self._store.files.local_folder / card_folder(found[1]),
                    )


@contextmanager
def serving_pages(store: Store) -> Iterator[None]:
    """Raises `OSError` if the port is taken."""
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
    app = Starlette(routes=[Mount("/", _Pages(store))], middleware=[hosts])
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off"))
    with socket.create_server((HOST, pages_port(store))) as listening:
        thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join(5)
