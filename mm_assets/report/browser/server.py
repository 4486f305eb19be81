"""The routes, what guards them, and the server on loopback."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from mm_assets.errors import MMAssetsError, SettingsError
from mm_assets.report.browser import comparison, lists, releases, row
from mm_assets.report.browser.links import Links
from mm_assets.report.browser.shelf import Shelf
from mm_assets.report.rendering import render
from mm_assets.store.pages import BY_RECEIPT, HOST, pages_port
from mm_assets.store.releases import CURRENT
from mm_assets.store.store import Store

View = Callable[[Shelf, Request], Response]

_VIEWS: dict[str, View] = {
    "/": releases.index,
    "/diff": comparison.compare,
    f"/{BY_RECEIPT}/{{key}}/{{list}}": releases.by_receipt,
    "/{release}": releases.overview,
    "/{release}/README.md": releases.card,
    "/{release}/croissant.json": releases.metadata,
    "/{release}/rows/{id}": row.whole,
    "/{release}/rows/{id}/thumbnail": row.thumbnail,
    "/{release}/{list}": lists.listed,
}
_HEADERS = {
    # A copy in the browser's cache would outlast an exclusion.
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    # So that no other site can embed a page or a picture, or learn what was searched for.
    "content-security-policy": "frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
}


def make_app(location: str) -> Starlette:
    shelf = Shelf(location)

    def endpoint(view: View) -> Callable[[Request], Response]:
        def answer(request: Request) -> Response:
            response = view(shelf, request)
            response.headers.update(_HEADERS)
            if view in (releases.index, lists.listed):
                release = request.path_params.get("release", CURRENT)
                response.background = BackgroundTask(shelf.prepare, release)
            return response

        return answer

    # Any other name could be one that a web page has pointed at this machine.
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
    return Starlette(
        routes=[Route(path, endpoint(view)) for path, view in _VIEWS.items()],
        middleware=[hosts],
        exception_handlers={MMAssetsError: _refusal, HTTPException: _refusal},
    )


def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = 400 if isinstance(error, SettingsError) else 409, str(error)
    page = render("refusal.html", links=Links.of(request), message=message)
    return HTMLResponse(page, status, _HEADERS)


@contextmanager
def serving_pages(store: Store, port: int | None = None) -> Iterator[str]:
    """Gives its address. Raises `OSError` if the port is taken."""
    app = make_app(store.location)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off"))
    with socket.create_server((HOST, pages_port(store) if port is None else port)) as listening:
        thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
        address = f"http://{HOST}:{listening.getsockname()[1]}"
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join(5)
