"""The index of releases, and each one's overview and card."""

from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    JSONResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
)

from mm_assets.lineage.catalog import list_releases
from mm_assets.report import page
from mm_assets.report.browser.links import Links
from mm_assets.report.browser.shelf import Shelf
from mm_assets.report.card.croissant import croissant
from mm_assets.report.card.facts import CardFacts, gather_facts
from mm_assets.report.card.markdown import markdown
from mm_assets.report.rendering import render
from mm_assets.store.last_build import LAST_ATTEMPT
from mm_assets.store.pages import LAST_BUILD
from mm_assets.store.pins import read_pins
from mm_assets.store.releases import readable_current, readable_provenances

_QUICK_TO_SEARCH = 20_000
"""Of more samples, the overview does not wait for the search for leaks."""


def index(shelf: Shelf, request: Request) -> Response:
    store = shelf.store
    shown = render(
        "index.html",
        links=Links.of(request),
        store=store.location,
        releases=list_releases(store.location),
        pins=read_pins(store),
        has_built=store.read(LAST_ATTEMPT) is not None,
    )
    return HTMLResponse(shown)


def overview(shelf: Shelf, request: Request) -> Response:
    subject, search = shelf.open(request.path_params["release"])
    subject.require_tokenized()
    listing = search.listing
    leaks = listing.found_leaks if listing.size > _QUICK_TO_SEARCH else listing.leaks()
    shown = page.overview(subject, listing, leaks)
    links = Links.of(request, subject)
    return HTMLResponse(render("release.html", **shown, links=links, counts=search.counts()))


def by_receipt(shelf: Shelf, request: Request) -> Response:
    """Leads to the current release if it has that work, else to the newest that does.

    Dagster links to a partition before it is known whether, and in which release, it is published.
    """
    key, current = request.path_params["key"], readable_current(shelf.store)
    candidates = [*(current[1:] if current else ()), *readable_provenances(shelf.store)]
    having = (
        one.release
        for one in candidates
        if any(key in stages.values() for stages in one.partition_receipts.values())
    )
    listed = f"{next(having, LAST_BUILD)}/{quote(request.path_params['list'])}"
    # Relative, since a tunnel or a proxy may serve the pages under a path of its own.
    return RedirectResponse(f"../../{listed}?{request.url.query}")


def card(shelf: Shelf, request: Request) -> Response:
    return PlainTextResponse(markdown(_facts(shelf, request)))


def metadata(shelf: Shelf, request: Request) -> Response:
    return JSONResponse(croissant(_facts(shelf, request)))


def _facts(shelf: Shelf, request: Request) -> CardFacts:
    return gather_facts(shelf.store, shelf.release_id(request.path_params["release"]))
