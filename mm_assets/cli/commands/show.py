"""`mm-assets show`."""

import json
from collections.abc import Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Argument

from mm_assets.cli.options import JsonOption, LastBuildOption, StoreOption, located
from mm_assets.cli.output import console, print_json, say
from mm_assets.wording import counted, plain, time_range, timed_frames

if TYPE_CHECKING:
    from mm_assets.report.sample import ShownSample
    from mm_assets.report.transcript import Piece

_OPEN, _CLOSE = "⟦", "⟧"
_ENDS = 200


def show(
    sample_id: Annotated[str, Argument(help="Its start will do.")],
    store: StoreOption = None,
    release: LastBuildOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a sample as the model sees it, with its taught tokens marked."""
    from mm_assets.pipeline.progress import Progress
    from mm_assets.report.sample import find_sample

    shown = find_sample(located(store), sample_id, release, Progress())
    if as_json:
        print_json(shown)
    else:
        print_sample(shown)


def print_sample(shown: "ShownSample", brief: bool = False) -> None:
    """`brief` leaves out the middle of each long run of text."""
    say(f"Sample {shown.sample_id}: {shown.place}", style="bold")
    taught = f"{shown.taught_tokens:,} taught and marked {_OPEN}so{_CLOSE}"
    say(f"{counted(shown.tokens, 'token')}, {taught}. Content {shown.content_id[:16]}.")
    if shown.metadata:
        say(f"Metadata: {json.dumps(shown.metadata, ensure_ascii=False)}")
    for clip in shown.videos:
        frames = _shortened(timed_frames(clip.frames, clip.seconds), brief)
        say(f"Clip {clip.key}, {time_range(clip.start, clip.end)}, {frames}")
    if shown.note:
        say(f"{shown.note} So this is the stored text, without the template.", style="yellow")
    _print(shown.turns, "\n" if shown.note else "", brief)
    if shown.rejected:
        say("Rejected reply:", style="bold")
        _print(shown.rejected, "\n" if shown.note else "", brief)


def _shortened(text: str, brief: bool) -> str:
    return f"{text[:_ENDS]} […] {text[-_ENDS:]}" if brief and len(text) > 3 * _ENDS else text


def _print(turns: Sequence[Sequence["Piece"]], between: str, brief: bool) -> None:
    text = Text("\n")
    for turn in turns if between else [list(chain(*turns))]:
        for taught, pieces in groupby(turn, lambda piece: piece.supervised):
            run = plain("".join(f"{p.text}*{p.pads}" if p.pads else p.text for p in pieces))
            run = _shortened(run, brief)
            text.append(f"{_OPEN}{run}{_CLOSE}" if taught else run, "green" if taught else "dim")
        text.append(between)
    console().print(text, soft_wrap=True)
