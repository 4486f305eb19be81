"""`mm-assets init`."""

from pathlib import Path

from mm_assets.cli.options import (
    JsonOption,
    ModelOption,
    OverlayOption,
    SetOption,
    SourceOption,
    StoreOption,
    flags,
)
from mm_assets.cli.output import print_json, say


def init(
    source: SourceOption = None,
    overlay: OverlayOption = None,
    model: ModelOption = None,
    store: StoreOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write mm-assets.toml, workspace.yaml and dagster.yaml here. Existing files are kept."""
    from mm_assets.cli.templates import project_files

    files = project_files(
        flags(assignments, source=source, overlay=overlay, model=model, store=store)
    )
    kept = [name for name in files if Path(name).exists()]
    written = [name for name in files if name not in kept]
    for name in written:
        Path(name).write_text(files[name], encoding="utf-8")
    if as_json:
        print_json({"written": written, "kept": kept})
        return
    for name in files:
        say(f"Kept {name}, which exists already." if name in kept else f"Wrote {name}.")
    say('Check the settings in mm-assets.toml, then run "mm-assets plan" and "mm-assets build".')
