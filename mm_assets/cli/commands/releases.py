"""`mm-assets releases`."""

from rich.filesize import decimal

from mm_assets.cli.options import JsonOption, StoreOption, located
from mm_assets.cli.output import print_json, print_table, say


def releases(store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List the releases, newest first."""
    from mm_assets.lineage.catalog import list_releases

    found = list_releases(location := located(store))
    if as_json:
        print_json(found)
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
        _print_history(location)


def _print_history(location: str) -> None:
    from mm_assets.store.rollbacks import read_hold, read_rollbacks
    from mm_assets.store.store import Store
    from mm_assets.store.withdrawals import read_withdrawals

    store = Store(location)
    deeds = [
        *(
            (w.when, w.who, f"withdrew {w.release}", "; ".join(w.reasons))
            for w in read_withdrawals(store)
        ),
        *(
            (r.when, r.who, f"rolled {r.previous} back to {r.release}", r.reason)
            for r in read_rollbacks(store)
        ),
    ]
    for when, who, what, why in sorted(deeds, reverse=True):
        say(f"{when:%Y-%m-%d %H:%M:%S}  {who} {what}{f': {why}' if why else ''}")
    if read_hold(store):
        say("The automation waits until someone builds by hand.", style="yellow")
