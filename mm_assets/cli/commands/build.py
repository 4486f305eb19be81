"""`mm-assets build`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal

from typer import Option

from mm_assets.cli.bars import progress_bars
from mm_assets.cli.commands.show import print_sample
from mm_assets.cli.options import JsonOption, with_settings
from mm_assets.cli.output import print_json, print_table, say, warn
from mm_assets.settings import Settings
from mm_assets.settings.resolution import Resolved
from mm_assets.wording import counted


@with_settings
def build(
    given: dict[str, Any],
    until: Annotated[
        Literal["tokenized_rows"] | None,
        Option(help="Stop short of the GPU: no weights are fetched."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Build what is stale, and publish a release."""
    from mm_assets.store.last_build import build_settings

    run_and_print(partial(build_settings, given), until, as_json)


def say_kept(resolved: Resolved, as_json: bool) -> None:
    if resolved.repeats:
        say(
            f"No source is given, so the last build of {resolved.settings.store} is repeated.",
            stderr=as_json,
        )
    if kept := _as_flags(resolved.kept):
        line = f"Kept from the store's last build: {kept}. A value that you give wins."
        say(line, stderr=as_json)
    if ended := _as_flags(resolved.ended):
        line = f"Not kept from the store's last build: {ended}. {resolved.file} names others."
        say(line, style="yellow", stderr=as_json)


def _as_flags(values: Mapping[str, Any]) -> str:
    if "eval_sets" in values:
        values = {**values, "eval_sets": ",".join(one["source"] for one in values["eval_sets"])}
    return ", ".join(f"{name}={value}" for name, value in values.items())


def run_and_print(resolve: Callable[[], Resolved], until: str | None, as_json: bool) -> None:
    from mm_assets import building
    from mm_assets.store.releases import release_ids
    from mm_assets.store.store import Store

    say_kept(resolved := resolve(), as_json)
    first = not release_ids(Store(resolved.settings.store))
    with progress_bars() as progress:
        result = building.build(resolve, until=until, progress=progress)
    if as_json:
        print_json(result)
    else:
        print_result(result, resolved.settings, first)


def print_result(
    result: Mapping[str, Any], settings: Settings, first: bool, reword: Callable[[str], str] = str
) -> None:
    """The `first` build of a store also shows a sample. Advice goes through `reword`."""
    from mm_assets.pipeline.progress import Progress
    from mm_assets.report.sample import find_sample
    from mm_assets.store.source import is_stored

    if is_stored(settings.source) and not settings.datasets:
        result = {**result, "shards_removed": 0}  # Every edit gives such a shard a new name.
    _print(result, bool(settings.test_fraction or settings.validation_fraction), reword)
    if first and result["release"]:
        sample = _typical_sample(result["store"], result["release"])
        print_sample(
            find_sample(result["store"], sample, result["release"], Progress()), brief=True
        )


def _typical_sample(store: str, release: str) -> str:
    """The id of the first sample with a picture or a clip, or else of the first."""
    from mm_assets.store.contents import Contents
    from mm_assets.store.store import Store

    ids, seen = Contents(Store(store), release).manifest(["sample_id", "visual_positions"]).columns
    return ids[int((seen.to_numpy() > 0).argmax())].as_py()


def _print(result: Mapping[str, Any], wants_held_out: bool, reword: Callable[[str], str]) -> None:
    from mm_assets.pipeline.rejects import all_reasons
    from mm_assets.pipeline.warnings import release_notices

    configs = result["configs"]
    columns = ["rows", "rejected", *(["train", "validation", "test"] if result["release"] else [])]
    columns[2:2] = ["left_out"] if result["left_out"] else []
    rows = [[config, *(own.get(name, 0) for name in columns)] for config, own in configs.items()]
    total = ["total", *(sum(own.get(name, 0) for own in configs.values()) for name in columns)]
    say()
    print_table(["config", *columns], rows, total)
    say()
    if reasons := all_reasons(configs).most_common():
        say(f"Rejected: {', '.join(f'{n:,} {reason}' for reason, n in reasons)}.")
        say(f"  {reasons[0][0]}: {reword(result['ways_out'][reasons[0][0]])}")
    if left_out := result["left_out"]:
        say(f"Left out: {', '.join(f'{n:,} {reason}' for reason, n in left_out.items())}.")
    if (repeats := result["duplicates"]) and "duplicate" not in left_out:
        say(reword(f"Duplicates: {repeats:,}, which drop_duplicates=true leaves out."))
    if result["release"] and result["rows"] > 2 and wants_held_out and total[-3] == result["rows"]:
        advice = (
            "No row is held out, since each shares a picture or a clip with train or has been in "
            "train. New split settings draw again, and split_unit=group lets splits share them."
        )
        say(reword(advice))
    for warning in result["warnings"]:
        warn(warning["title"], reword(warning["detail"]))
    say(f"Shards: {result['shards_built']:,} built, {result['shards_reused']:,} reused.")
    if result["partitions"] > result["shards_built"] + result["shards_reused"]:
        say(f"Partitions: {result['partitions_built']:,} of {result['partitions']:,} built.")
    if not result["release"]:
        say(reword('Stopped before encoding. "mm-assets report" shows what the model would see.'))
        return
    images, clips = ((result[f"{k}_encoded"], result[f"{k}_reused"]) for k in ("images", "videos"))
    if any(images) or not any(clips):
        say("Images: {:,} encoded, {:,} reused.".format(*images))
    if any(clips):
        say("Clips: {:,} encoded, {:,} reused.".format(*clips))
    for title, detail in release_notices(result, result["untrained"]):
        warn(title, reword(detail))
    if gone := result["shards_removed"]:
        say(f"This release lacks {counted(gone, 'shard')} of the one before.", style="yellow")
    kind = "Partial release" if result["partial"] else "Release"
    state = "is current" if result["current"] else "lies beside the current, full one"
    say(f"{kind} {result['release']} {state} in {result['store']}.", style="bold green")
    if not result["current"]:
        say(reword(f'"mm-assets report --release {result["release"]}" shows it.'))
