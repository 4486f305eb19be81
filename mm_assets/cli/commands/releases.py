"""`mm-assets releases`."""

from dataclasses import asdict

from rich.filesize import decimal

from mm_assets.cli.options import JsonOption, StoreOption, flags
from mm_assets.cli.output import print_json, print_table, say


def releases(store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List the releases, newest first."""
    from mm_assets.lineage.catalog import list_releases
    from mm_assets.store.last_build import locate_store

    found = list_releases(locate_store(flags(store=store)))
    if as_json:
        print_json([asdict(one) for one in found])
    elif not found:
        say('There is no release yet. Run "mm-assets build".')
    else:
        rows = [
            [
                one.release,
                f"{one.published_at:%Y-%m-%d %H:%M:%S}",
                ", ".join(mark for mark in ("current", "partial", "damaged") if getattr(one, mark)),
                *(
                    "?" if count is None else count
                    for count in (one.rows, one.rejected, one.shards)
                ),
                "?" if one.bytes is None else decimal(one.bytes),
                one.model or "?",
            ]
            for one in found
        ]
        headers = ["release", "published (UTC)", "", "rows", "rejected", "shards", "size", "model"]
        print_table(headers, rows)
