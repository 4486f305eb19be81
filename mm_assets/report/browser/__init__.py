"""A browser over a store. It renders each page on request, and writes nothing.

/                        the releases
/diff?old=&new=          two of them side by side
/RELEASE                 counts, findings and provenance
/RELEASE/LIST?text=...   samples, rejects, left-out, overlaps or leaks
/RELEASE/rows/ID         one row, whole
/RELEASE/README.md       the card, with croissant.json beside it
"""

from mm_assets.report.browser.server import make_app, serving_pages

__all__ = ["make_app", "serving_pages"]
