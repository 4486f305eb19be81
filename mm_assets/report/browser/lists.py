"""One page of the samples, rejects, left-out rows, overlaps or leaks that fit a search."""

from typing import Any, cast

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from mm_assets.errors import SettingsError
from mm_assets.report.browser.links import Links, Paging
from mm_assets.report.browser.shelf import Shelf
from mm_assets.report.entries import originals, read_entries
from mm_assets.report.listing import Kind, Listing
from mm_assets.report.pairs import leak_pairs, overlap_pairs
from mm_assets.report.rendering import render
from mm_assets.store.formats.tables import SPLITS, tally

_SIZES = {"samples": 25, "rejects": 25, "left-out": 25, "overlaps": 10, "leaks": 10}


def listed(shelf: Shelf, request: Request) -> Response:
    if (name := request.path_params["list"]) not in _SIZES:
        raise HTTPException(404)
    subject, search = shelf.open(request.path_params["release"])
    listing, links = search.listing, Links.of(request, subject)
    shown = {
        "subject": subject,
        "links": links,
        "tab": name,
        "sought": links.search.get("text"),
        "options": _options(listing, name),
    }
    try:
        found = search.find(links.choice())
        numbers = search.leaks(found) if name == "leaks" else found.numbers[name]
        paging = Paging.of(request, len(numbers), _SIZES[name])
    except SettingsError as error:
        # On the page of the form, so that the search can be mended and need not be typed again.
        problem = str(error).replace("Setting where", "The condition")
        return HTMLResponse(render("list.html", **shown, counts={}, problem=problem), 400)
    page = render(
        "list.html",
        **shown,
        **_items(listing, name, numbers[paging.span]),
        problem=None,
        counts=search.counts(found),
        gaps=found.gaps,
        paging=paging,
        hidden=listing.hidden_samples,
        leaks=listing.found_leaks,
    )
    return HTMLResponse(page)


def _items(listing: Listing, name: str, numbers: np.ndarray) -> dict[str, Any]:
    if name == "leaks":
        return {"pairs": leak_pairs(listing, [listing.leaks().found[n] for n in numbers])}
    if name == "overlaps":
        return {"pairs": overlap_pairs(listing, read_entries(listing, "left-out", numbers))}
    entries = read_entries(listing, cast(Kind, name), numbers)
    return {"entries": entries, "originals": originals(listing, entries)}


def _options(listing: Listing, name: str) -> dict[str, list[str]]:
    """What each field of the form can be."""
    shards = [partition.shard for partition in listing.partitions]
    absent = name in ("rejects", "left-out")
    return {
        "dataset": sorted({shard.dataset for shard in shards}),
        "config": sorted({shard.config for shard in shards}),
        "split": list(SPLITS) if name in ("samples", "leaks") else [],
        "reason": list(tally(listing.tables[cast(Kind, name)]["reason"])) if absent else [],
        "shard": list(dict.fromkeys(shard.path for shard in shards)),
    }
