"""A whole build as one call. `mm-assets build` prints what it returns."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from mm_assets.graph import STEPS, run_steps
from mm_assets.io.disk import explained_disk_errors
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.steps.order import wanted_stages
from mm_assets.pipeline.summary import summarise
from mm_assets.settings.resolution import Resolved


def build(
    resolve: Callable[[], Resolved],
    *,
    until: str | None = None,
    progress: Progress | None = None,
    history: bool = True,
) -> dict[str, Any]:
    """Builds what is stale and publishes a release, or stops after the stage `until`.

    `resolve` gives the settings, and is asked again after a wait for another build, whose settings
    may stay. With `history`, Dagster is told of the outcome last, which also writes the pages that
    its UI links to and runs the checks that only warn.
    """
    resolved = resolve()
    with ExitStack() as stack:
        stack.enter_context(explained_disk_errors(resolved.settings.store))
        running = stack.enter_context(Build(resolved, str(uuid.uuid4()), progress, resolve))
        stages = [stage.name for stage in wanted_stages(running.inputs.settings, until)]
        targets = stages if until else list(STEPS)
        if history:
            from mm_assets.defs.history.recording import recording

            stack.enter_context(recording(running, targets))
        for _ in run_steps(running, targets):
            pass
        return summarise(running)
