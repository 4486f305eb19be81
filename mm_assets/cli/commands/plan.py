"""`mm-assets plan`."""

from collections import defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal
from typer import Exit

from mm_assets.cli.bars import progress_bars
from mm_assets.cli.commands.build import say_kept
from mm_assets.cli.options import JsonOption, with_settings
from mm_assets.cli.output import print_json, print_table, say, warn
from mm_assets.wording import counted, counted_media, some

if TYPE_CHECKING:
    from mm_assets.pipeline.planning.forecast import FileForecast, Forecast, PartitionForecast

_STYLES = {"failing": "red", "new": "green", "stale": "yellow", "orphaned": "magenta", "fresh": ""}
_FIELDS_SHOWN, _SHARDS_SHOWN = 12, 20


@with_settings
def plan(given: dict[str, Any], as_json: JsonOption = False) -> None:
    """Show what `build` would do with the same options, and why. Fails if a shard would."""
    from mm_assets.pipeline.inputs import Inputs
    from mm_assets.pipeline.planning.forecast import forecast
    from mm_assets.pipeline.planning.plan import make_plan
    from mm_assets.store.last_build import build_settings

    say_kept(resolved := build_settings(given), as_json)
    inputs = Inputs(resolved.settings, fetch=False)
    with progress_bars() as progress:
        result = forecast(inputs, make_plan(inputs, progress=progress))
    if as_json:
        by_status = {s: [f.shard for f in result.shards if f.status == s] for s in _STYLES}
        images, clips, unknown = _to_encode(result)
        counts = {"images_to_encode": images, "videos_to_encode": clips}
        print_json(
            {**by_status, **(dict.fromkeys(counts) if unknown else counts), **asdict(result)}
        )
    else:
        _print(result)
    if any(shard.status == "failing" for shard in result.shards):
        raise Exit(1)


def _to_encode(result: "Forecast") -> tuple[int, int, int]:
    """The images and clips known to need encoding, and the shards for which that is unknown."""
    images = [shard.images_to_encode for shard in result.shards]
    clips = sum(shard.videos_to_encode or 0 for shard in result.shards)
    return sum(filter(None, images)), clips, images.count(None)


def _print_fields(files: list["FileForecast"]) -> None:
    """Files whose fields serve alike are shown once."""
    alike: dict[tuple[tuple[str, str], ...], list[str]] = defaultdict(list)
    for file in (file for file in files if file.fields):
        alike[tuple(file.fields.items())].append(file.shard)
    for fields, shards in alike.items():
        say(f"Fields of {some(shards)}", style="bold")
        for use in dict.fromkeys(use for _, use in fields):
            say(f"  {use}: {some([name for name, its in fields if its == use], _FIELDS_SHOWN)}")
        say()


def _print_costs(result: "Forecast", noun: str) -> None:
    images, clips, unknown = _to_encode(result)
    what = "Images and clips" if result.estimated_videos else "Images"
    known = (counted_media(images, clips) or "0") if result.estimated_videos else f"{images:,}"
    if unknown:
        say(
            f"{what} to encode: not known yet for {counted(unknown, noun)}"
            f"{f', and {known} for the others' if images or clips else ''}. It is known once a "
            'shard is tokenized ("mm-assets build --until tokenized_rows") and the weights are at '
            "hand."
        )
    else:
        say(f"{what} to encode: {known}.")
    if result.estimated_videos:
        say(
            f"Clips: about {result.estimated_videos:,}, with "
            f"{counted(result.estimated_video_frames, 'chosen frame')}, "
            f"{counted(result.estimated_video_tokens, 'token')} and "
            f"{decimal(result.estimated_video_bytes)} of features."
        )
    if not result.estimated_tokens:
        say(
            "None of the rows that were tried makes a sample, so the size is not known. "
            '"mm-assets build --until tokenized_rows" tries every row, and says why.',
            style="yellow",
        )
        return
    say(f"Tokens in all samples: about {result.estimated_tokens:,}.")
    say(f"Size of the release on disk: about {decimal(result.estimated_bytes)}.")


def _print(result: "Forecast") -> None:
    if result.files:
        rows = [
            [
                f.shard,
                f.layout or "",
                f.picture_root or "none needed",
                f.rows,
                f.partitions,
                f.source_split or "",
            ]
            for f in result.files
        ]
        print_table(["file", "layout", "picture root", "rows", "partitions", "held out as"], rows)
        say()
        _print_fields(result.files)
    noun = "partition" if any(file.partitions > 1 for file in result.files) else "shard"
    for status, style in _STYLES.items():
        alike: dict[tuple[str, ...], list[PartitionForecast]] = defaultdict(list)
        for shard in result.shards:
            if shard.status == status:
                alike[shard.reasons].append(shard)
        for reasons, shards in alike.items():
            say(f"{counted(len(shards), noun)} {status}", style=f"bold {style}")
            for reason in reasons:
                say(f"  {reason}" if status == "failing" else f"  why: {reason}")
            listed = shards if status in ("new", "stale", "orphaned") else []
            for shard in listed[:_SHARDS_SHOWN]:
                start = f"  from {shard.stages[0]}" if shard.stages else ""
                media = counted_media(shard.images_to_encode or 0, shard.videos_to_encode or 0)
                say(f"    {shard.shard}{start}{f', {media} to encode' if media else ''}")
            if len(listed) > _SHARDS_SHOWN:
                say(f"    and {len(listed) - _SHARDS_SHOWN:,} more, which --json lists")
    _print_costs(result, noun)
    for warning in result.warnings:
        warn(warning.title, warning.detail)
    for reason in result.release_reasons:
        say(f"The release is out of date: {reason}.", style="yellow")
    if result.release:
        say(f"Nothing to do: release {result.release} is up to date.", style="bold green")
