"""`mm-assets ui`."""

import contextlib
import signal
import threading
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mm_assets.cli.options import with_settings
from mm_assets.cli.output import say


@with_settings
def ui(
    given: dict[str, Any],
    port: Annotated[int, Option(min=1, max=65535, help="Port on 127.0.0.1.")] = 3000,
    pages_only: Annotated[
        bool, Option("--pages-only", help="Serve only the browser over the store, without Dagster.")
    ] = False,
) -> None:
    """Browse a store, and open Dagster on it. Runs use the last build's settings and these."""
    from mm_assets.defs.history.instance import dagster_home, namespace_of, open_instance
    from mm_assets.defs.history.sync import sync_shards
    from mm_assets.defs.resources import require_crons
    from mm_assets.defs.server import require_free, serve
    from mm_assets.errors import SettingsError
    from mm_assets.pipeline.inputs import Inputs
    from mm_assets.report.browser import serving_pages
    from mm_assets.store.last_build import resume_settings
    from mm_assets.store.pages import HOST, pages_port
    from mm_assets.store.store import Store

    def warn(text: str) -> None:
        say(text, style="yellow", stderr=True)

    def announce(log: Path) -> None:
        address = f"http://{HOST}:{port}/asset-groups"
        say(f"The UI of {opened.location} is at {address}", style="bold green")
        say(f"Ctrl-C stops it, and any run that it started. Dagster's log is {log}.")

    settings = resume_settings(given, by_hand=True).settings
    if not pages_only:
        require_free(port)
    # With no source there is nothing to build, so a store that is not there is a slip.
    opened = (Store if settings.source or settings.datasets else Store.existing)(settings.store)
    if opened.damage:
        raise opened.damage
    if options := {name: getattr(settings, name) for name in given.keys() - {"store"}}:
        require_crons(settings)
        Inputs(settings, fetch=False).source.shards()
    if not opened.exists():
        opened.mark()
    pages = f"http://{HOST}:{pages_port(opened)}/"
    # SIGINT too, which a shell leaves ignored in a background job and all that the job starts.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        try:
            stack.enter_context(serving_pages(opened))
        except OSError as error:
            cause = f"The browser cannot use port {pages_port(opened)}: {error.strerror}."
            if pages_only:
                raise SettingsError(f"{cause} Is it running already, at {pages}?") from None
            warn(f"{cause} Dagster's links open only if this store's browser is running already.")
        else:
            say(f"Browse the samples of {opened.location} at {pages}", style="bold green")
        if pages_only:
            threading.Event().wait()
        home = dagster_home(opened, warn)
        with open_instance(opened, lambda _: None) as instance:
            if prefix := (namespace := namespace_of(instance, opened)).prefix:
                raise SettingsError(
                    f"DAGSTER_HOME shows this store under the prefix {prefix}. Use that "
                    "instance's UI with --pages-only, or unset DAGSTER_HOME."
                )
            if problem := sync_shards(instance, namespace, settings):
                warn(problem)
        say("Starting Dagster.", stderr=True)
        serve(opened, home, options, port, announce)
