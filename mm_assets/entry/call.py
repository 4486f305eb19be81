"""From the arguments of `build` to the command's own steps."""

import gc
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from mm_assets import building
from mm_assets.cli.bars import progress_bars
from mm_assets.cli.commands.build import print_result, say_kept
from mm_assets.cli.output import say
from mm_assets.entry.interrupts import losing_no_interrupt
from mm_assets.entry.ranks import on_one_rank
from mm_assets.entry.result import BuildResult
from mm_assets.entry.unchecked import leaving_none_unchecked
from mm_assets.errors import SettingsError, SourceError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.storing import starts_alike, store_rows
from mm_assets.settings.advice import IN_PYTHON
from mm_assets.settings.resolution import Resolved, require_known
from mm_assets.sources.memory.splits import splits_of
from mm_assets.store.last_build import build_settings
from mm_assets.store.releases import release_ids
from mm_assets.store.source import SCHEME
from mm_assets.store.store import Store

_PLAIN = str | int | float | None
_OTHER_ROWS = (
    "This rank gave build other rows than the rank that built. Give every rank all of the rows, "
    "in the same order, and so give any shuffle a seed. The trainer shares the samples out."
)


def call(source: Any, keywords: dict[str, Any], until: str | None, quiet: bool) -> BuildResult:
    require_known(keywords, "the keywords of build")
    if until not in (None, "tokenized_rows"):
        raise SettingsError(f"until takes 'tokenized_rows', and not {until!r}.")
    flags = {name: _as_flag(name, value) for name, value in keywords.items()}
    splits = None
    if isinstance(source, str | os.PathLike):
        flags["source"] = os.fspath(source)
    elif source is not None:
        splits, flags["source"] = splits_of(source), f"{SCHEME}pending"
    with IN_PYTHON.rewording(flags.get("store")):
        resolved = build_settings(flags)
    settings = resolved.settings

    def run() -> dict[str, Any]:
        if not quiet:
            _say_origins(resolved)
        first = not release_ids(Store(settings.store))
        with ExitStack() as stack:
            progress = Progress() if quiet else stack.enter_context(progress_bars())
            if splits is not None:
                with explained_disk_errors(settings.store):
                    flags["source"] = store_rows(splits, settings, progress)
                stack.enter_context(leaving_none_unchecked(settings, flags["source"]))
            stack.enter_context(losing_no_interrupt())
            result = building.build(partial(build_settings, flags), until=until, progress=progress)
            if result["run_id"]:
                _free_models()
        if not quiet:
            print_result(result, settings, first, partial(IN_PYTHON.reword, store=settings.store))
        return {**result, "source": flags.get("source")}

    with IN_PYTHON.rewording(settings.store):
        result = on_one_rank(run, settings)
        built = result.pop("source")
        is_anothers = built != flags.get("source")
        if splits and is_anothers and not starts_alike(splits, Store(settings.store), built):
            raise SourceError(_OTHER_ROWS)
    return BuildResult(result)


def _free_models() -> None:
    """A trainer comes next, perhaps in another process, and needs the device's memory."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _as_flag(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _as_flag(name, one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_as_flag(name, one) for one in value]
    if name in ("datasets", "eval_sets") and not isinstance(value, _PLAIN):
        raise SettingsError(
            f"{name} takes paths and URLs, and not a {type(value).__name__}. Save it with "
            "to_parquet, and give that file."
        )
    if name == "model" and not isinstance(value, str):
        raise SettingsError(
            f"model takes a Hub id or a folder, and not a {type(value).__name__}. Give what you "
            "gave from_pretrained."
        )
    return value


def _say_origins(resolved: Resolved) -> None:
    """A notebook does not show what else lies in its folder."""
    if names := [name for name, origin in resolved.origins.items() if origin == "file"]:
        say(f"From {resolved.file or 'the last build'}: {', '.join(names)}.")
    say_kept(resolved, as_json=False)
