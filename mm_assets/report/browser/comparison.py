"""Two releases side by side, as `diff` compares them."""

from collections.abc import Sequence
from itertools import zip_longest

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from mm_assets.report.browser.links import Links, Paging
from mm_assets.report.browser.shelf import Shelf
from mm_assets.report.entries import Entry, read_entries
from mm_assets.report.listing import KINDS, Listing
from mm_assets.report.marking import Span, differing
from mm_assets.report.rendering import render
from mm_assets.store.releases import CURRENT

_LISTS = ("added", "removed", "changed", "moved")
_SIZE, _TEXTS = 20, 2

Marked = list[tuple[str, str, Sequence[Span]]]


def compare(shelf: Shelf, request: Request) -> Response:
    query = request.query_params
    if not query.get("old"):
        raise HTTPException(400, "Choose two releases to compare on the list of releases.")
    ids = [shelf.release_id(query.get(side) or CURRENT) for side in ("old", "new")]
    old, new = (shelf.open(release)[1].listing for release in ids)
    found = shelf.diff(*ids)
    counts = {name: len(getattr(found, name)) for name in _LISTS}
    if (name := query.get("list") or max(_LISTS, key=lambda one: bool(counts[one]))) not in _LISTS:
        raise HTTPException(404)
    paging = Paging.of(request, counts[name], _SIZE)
    items = getattr(found, name)[paging.span]
    own = [item.sample_id for item in items]
    if name in ("changed", "moved"):
        before, after = _entries(old, items.old_ids()), _entries(new, own)
    else:
        # The other release may still have the row, as a reject or left out.
        absent = [item.sample_id if item.rejected else "" for item in items]
        before = _entries(old, own if name == "removed" else absent)
        after = _entries(new, own if name == "added" else absent)
    rows = [(item, _sides(a, b)) for item, a, b in zip(items, before, after, strict=True)]
    links = Links.of(request)
    page = render(
        "diff.html",
        links=links,
        sides=[(Links(links.root, one), side) for one, side in zip(ids, (old, new), strict=True)],
        found=found,
        counts=counts,
        tab=name,
        paging=paging,
        rows=rows,
    )
    return HTMLResponse(page)


def _entries(listing: Listing, ids: Sequence[str]) -> list[Entry | None]:
    found: dict[str, Entry] = {}
    for kind in KINDS:
        numbers = listing.numbers_of(kind, ids)
        found |= {one.sample_id: one for one in read_entries(listing, kind, numbers[numbers >= 0])}
    return list(map(found.get, ids))


def _sides(old: Entry | None, new: Entry | None) -> list[tuple[Entry | None, Marked]]:
    """Each with a few of its texts, and where they differ from the other side's."""
    both = old and new and old.kind == new.kind and not (old.absence or new.absence)
    if not (old and new and both and old.texts != new.texts):
        return [(one, _unmarked(one)) for one in (old, new)]
    shown: tuple[Marked, Marked] = [], []
    for was, now in zip_longest(old.texts, new.texts, fillvalue=("", "")):
        if was != now:
            spans = differing(was[1] or "", now[1] or "")
            for side, (role, text), own in zip(shown, (was, now), spans, strict=True):
                side += [(role, text, own)] if text else []
    return [(old, shown[0][:_TEXTS]), (new, shown[1][:_TEXTS])]


def _unmarked(entry: Entry | None) -> Marked:
    return [(name, text or "", ()) for name, text in (entry.glimpse(None, _TEXTS) if entry else ())]
