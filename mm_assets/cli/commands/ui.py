"""`mm-assets ui`."""

import contextlib
import signal
from pathlib import Path
from typing import Annotated

from typer import Option

from mm_assets.cli.options import (
    ModelOption,
    OverlayOption,
    SetOption,
    SourceOption,
    StoreOption,
    flags,
)
from mm_assets.cli.output import say


def ui(
    source: SourceOption = None,
    overlay: OverlayOption = None,
    model: ModelOption = None,
    store: StoreOption = None,
    assignments: SetOption = None,
    port: Annotated[int, Option(min=1, max=65535, help="Port on 127.0.0.1.")] = 3000,
) -> None:
    """Open the Dagster UI on a store. Its runs start from the last build's settings and these."""
    from mm_assets.defs.history.sync import sync_shards
    from mm_assets.defs.launching.instance import open_instance
    from mm_assets.defs.launching.server import HOST, require_free, serve
    from mm_assets.io.disk import explained_disk_errors
    from mm_assets.pipeline.inputs import Inputs
    from mm_assets.store.last_build import resume_settings, save_last_build
    from mm_assets.store.store import Store

    given = flags(assignments, source=source, overlay=overlay, model=model, store=store)
    resolved = resume_settings(given)
    settings = resolved.settings
    require_free(port)
    # With no source there is nothing to build, so a store that is not there is a slip.
    opened = (
        Store(settings.store)
        if settings.source or settings.datasets
        else Store.existing(settings.store)
    )
    with explained_disk_errors(opened.location):
        if given.keys() - {"store"}:
            # Listed first, so that a mistyped path is not what the schedule inherits.
            Inputs(settings, fetch=False).source.shards()
            save_last_build(opened, resolved)
        with open_instance(opened) as instance:
            if problem := sync_shards(instance, settings):
                say(problem, style="yellow", stderr=True)

    def announce(log: Path) -> None:
        say(
            f"The UI of {opened.location} is at http://{HOST}:{port}/asset-groups",
            style="bold green",
        )
        say(f"Ctrl-C stops it, and any run that it started. Dagster's log is {log}.")

    # SIGINT too, which a shell leaves ignored in a background job and all that the job starts.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    say("Starting Dagster.", stderr=True)
    with contextlib.suppress(KeyboardInterrupt):
        serve(opened, port, announce)
