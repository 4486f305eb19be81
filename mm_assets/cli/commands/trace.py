"""`mm-assets trace`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mm_assets.cli.options import (
    JsonOption,
    ReleaseOption,
    RowOption,
    ShardOption,
    StoreOption,
    located,
)
from mm_assets.cli.output import print_json, print_table, say
from mm_assets.errors import SettingsError
from mm_assets.wording import counted, some, time_range, timed_frames

if TYPE_CHECKING:
    from mm_assets.lineage.takedown.sightings import Sightings
    from mm_assets.lineage.trace import Origin, Trace, TracedSample
    from mm_assets.lineage.traced_media import TracedImage, TracedVideo


def trace(
    sample_id: Annotated[str | None, Argument(help="Of any row. Its start will do.")] = None,
    shard: ShardOption = None,
    row: RowOption = None,
    image: Annotated[
        str | None, Option(metavar="FILE_OR_SHA256", help="Find an image and its near-copies.")
    ] = None,
    video: Annotated[
        str | None, Option(metavar="FILE_OR_SHA256", help="Find a clip and its near-copies.")
    ] = None,
    store: StoreOption = None,
    release: ReleaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show where a sample came from, what became of a row, or where an image or a clip is used."""
    from mm_assets.lineage.trace import id_at, trace

    location = located(store)
    if [sample_id, shard, image, video].count(None) != 3 or (shard is None) != (row is None):
        raise SettingsError("Give a sample's id, or --shard and --row, or --image or --video.")
    if (named := video if image is None else image) is not None:
        from mm_assets.lineage.takedown.sightings import find_picture

        if release is not None:
            raise SettingsError("--image and --video search every release. Leave --release out.")
        sightings = find_picture(location, named, "video" if image is None else "image")
        return print_json(sightings) if as_json else _print_sightings(sightings)
    if shard is not None and row is not None:
        sample_id = id_at(location, shard, row, release)
    found = trace(location, sample_id or "", release)
    return print_json(found) if as_json else _print(found)


def _print_sightings(found: "Sightings") -> None:
    say(f"{'Clip' if found.kind == 'video' else 'Picture'} {found.sha256}", style="bold")
    if one := found.exclusion:
        say(f"Excluded on {one.when:%Y-%m-%d} by {one.who}: {one.reason}")
    rows = [
        [
            s.sample_id,
            s.place,
            s.match,
            s.sha256,
            ", ".join(f"{r} ({state})" for r, state in s.releases.items()),
        ]
        for s in found.samples
    ]
    if rows:
        print_table(["sample", "row", "match", "sha256", "releases"], rows)
    else:
        say("No release holds it.")
    if found.withdrawn:
        say(f"Withdrawn for holding it: {', '.join(found.withdrawn)}.")
    if found.unsearched:
        say(
            f"Near-copies could not be looked for in {some(found.unsearched)}. That takes the "
            "file itself, and the source of an undamaged release in format 2 or later.",
            style="yellow",
        )


def _print(found: "Trace") -> None:
    if found.absent_from:
        say(
            f"{found.sample_id} is not in the current release, {found.absent_from}. "
            f"The newest that has it is {found.release}.",
            style="yellow",
        )
    kind = "Rejected row" if found.rejected else "Left-out row" if found.left_out else "Sample"
    say(f"{kind} {found.sample_id} of release {found.release}", style="bold")
    if why := found.rejected or found.left_out:
        _section("Reason", f"{why.reason}: {why.detail}")
    where = f"{found.place} (config {found.config}, layout {found.layout})"
    _section("Source", where, *_origin(found.source))
    if overlay := found.overlay:
        adds = f"{overlay.path}, which adds {counted(len(overlay.columns), 'column')}"
        _section("Overlay", adds, *_origin(overlay))
    elif found.layout == "zebra":
        _section("Overlay", "not needed")
    for number, image in enumerate(found.images):
        _section(f"Image {number}", *_image(image))
    for number, clip in enumerate(found.videos):
        name, *rest = _image(clip)
        _section(f"Clip {number}", name, *_clip(clip), *rest)
    for name, contract in found.contracts.items():
        made = filter(None, [f"{contract.model} at {contract.revision}", contract.precision])
        _section(name.capitalize(), ", ".join(made), f"fingerprint {contract.fingerprint}")
    if found.placement:
        _print_placement(found.placement)
    say()
    print_table(
        ["stage", "run", "finished (UTC)", "host", "device"],
        [
            [run.stage, run.run_id, f"{run.finished_at:%Y-%m-%d %H:%M:%S}", run.host, run.device]
            for run in found.runs
        ],
    )


def _print_placement(place: "TracedSample") -> None:
    cap = f", cap {place.selected_cap}" if place.selected_cap else ""
    _section("Content", place.content_id)
    _section("Tokens", f"{place.sequence_length:,}, {place.supervised_tokens:,} supervised{cap}")
    _section(
        "Split",
        f"{place.split}, score {place.split_score:.6f}",
        f"group {place.group_id}",
        *([f"unit {place.unit}"] if place.unit != place.group_id else []),
        f"placed by {place.ledger_entry}" if place.ledger_entry else "in no ledger entry",
    )
    files = [f"{name} {file}" for name, file in place.files.items()]
    _section("Stored", f"partition {place.cache_shard}, index {place.cache_index}", *files)


def _origin(origin: "Origin") -> list[str]:
    pictures = [f"media files {origin.pictures_sha256}"] if origin.pictures_sha256 else []
    return [f"in {origin.location}", f"sha256 {origin.sha256}", *pictures]


def _image(image: "TracedImage") -> list[str]:
    sizes = " -> ".join(f"{stage} {w}x{h}" for stage, (w, h) in image.sizes.items())
    lines = [
        f"{image.column}, {image.role}{', from the overlay' if image.from_overlay else ''}",
        f"sha256 {image.sha256}",
        sizes,
    ]
    if image.grid:
        grid = "x".join(map(str, image.grid))
        lines.append(f"grid {grid}, {image.positions} positions, entry {image.entry}")
    for name, one in (image.features or {}).items():
        lines.append(f"{name}: {one.length:,} bytes at {one.offset:,} of {one.segment}")
    if run := image.encoded_by:
        when = f"{run.finished_at:%Y-%m-%d %H:%M:%S}"
        lines.append(f"encoded by run {run.run_id} at {when}, on {run.host}, {run.device}")
    return lines


def _clip(clip: "TracedVideo") -> list[str]:
    lines = [f"{clip.file or 'the clip'}, {time_range(clip.start, clip.end)}"]
    if clip.frames and clip.seconds:
        lines.append(timed_frames(clip.frames, clip.seconds))
    return lines + [f"decoded by {clip.decoder}"] * bool(clip.decoder)


def _section(title: str, *lines: str) -> None:
    for number, line in enumerate(lines):
        say(f"{'' if number else title:<11}{line}")
