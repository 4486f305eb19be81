"""What a build accepts, though its owner may not have meant it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.splits import named_split
from mm_assets.sources.identity import held_out_split
from mm_assets.store.upgrade.sources import warnings_in
from mm_assets.wording import counted, some

_REFERENCE = "A reference is written <image_start>[problem_image_1]<image_end>."
_OF_ROWS = {
    "unreferenced_picture": (
        "a question picture that nothing refers to",
        f"The model is not shown that picture. {_REFERENCE}",
    ),
    "stray_marker": (
        "an <image_start> or <image> that is no reference",
        f"The marker is trained on as text, and no picture takes its place. {_REFERENCE}",
    ),
    "special_token_as_text": (
        "a special token that frames turns or media typed in the text",
        "It stays ordinary text, so that no row can forge a turn. In a Zebra-CoT row every special "
        "token does, unless allowed_special_tokens names it.",
    ),
    "no_reply": (
        "a prompt and no reply",
        "Nothing in such a sample is taught: generate and GRPOTrainer answer it, and SFTTrainer "
        "refuses it. If a field holds the reply, name that field in the setting columns, as in "
        'columns = {completion = "solution"}.',
    ),
    "unread_clip_range": (
        "a field such as start or end beside a clip",
        "The field is only metadata, and does not cut the clip. To show a range, set "
        'columns = {video_start = "start", video_end = "end"}. If the whole clip is meant, list '
        "the fields in ignore_fields.",
    ),
    "frames_differ": (
        "a clip with other frames than the video processor chooses by itself",
        "The clip is too short for the processor's sampler, or was cut down to video_max_frames "
        "or to max_sequence_length. To show a model the same at inference, give it an item's "
        "frames.",
    ),
    "template_writes_date": (
        "a date that the chat template writes",
        "It is template_date, and not today's, so that the cache stays the same from day to day.",
    ),
}
_SKIPS_SHOWN = 3


@dataclass(frozen=True)
class BuildWarning:
    kind: str
    count: int
    """Of rows, shards or files, as the title says."""
    title: str
    detail: str


def build_warnings(
    inputs: Inputs, partitions: Sequence[PartitionState], skipped: Mapping[str, str] | None = None
) -> list[BuildWarning]:
    """`skipped` replaces `Source.skipped`. Rows count once they have been through a stage."""
    found = list(_of_rows(partitions))
    skipped = inputs.source.skipped if skipped is None else skipped
    ignored = [
        shard.path
        for shard in dict.fromkeys(partition.shard for partition in partitions)
        if inputs.settings.of(shard.dataset).source_splits is None
        and held_out_split(shard.own_path) != named_split(inputs, shard)
    ]
    if ignored:
        detail = (
            f"Earlier releases drew train from {some(ignored)}, so this one does too. Set "
            "source_splits=true to hold those rows out, and score no older model on them."
        )
        title = f"{counted(len(ignored), 'shard')} named like held-out data"
        found.append(BuildWarning("held_out_name", len(ignored), title, detail))
    if skipped:
        causes = [f"{path} {why}" for path, why in list(skipped.items())[:_SKIPS_SHOWN]]
        rest = list(skipped)[_SKIPS_SHOWN:]
        detail = " ".join([*causes, *([f"Also skipped: {some(rest)}."] if rest else [])])
        title = f"{counted(len(skipped), 'data file')} skipped"
        found.append(BuildWarning("skipped_file", len(skipped), title, detail))
    return found


def split_warnings(summary: Mapping) -> Iterator[BuildWarning]:
    """Of a release's summary."""
    if count := summary.get("rows_following_names"):
        detail = (
            "Each has the same first user turn and pictures as a row in a held-out file, and a "
            "group is never split. They are held out with it."
        )
        title = f"{counted(count, 'row')} in another split than their file's name says"
        yield BuildWarning("group_in_held_out_file", count, title, detail)
    if summary and not any(counts["train"] for counts in summary["configs"].values()):
        detail = "Every row is held out. If a file's name did that, set source_splits=false."
        yield BuildWarning("empty_train", 1, "The train split is empty", detail)


def release_notices(counts: Mapping, untrained: bool) -> Iterator[tuple[str, str]]:
    """Titles and details. `build --json` has fields for these, so they are no `BuildWarning`."""
    if moved := counts.get("groups_left_train"):
        detail = (
            "A model that was trained on an earlier release may have seen held-out rows. Splits "
            "stick between full builds with the same split settings, unless a file's name holds a "
            "row out."
        )
        yield f"{counted(moved, 'group')} left train", detail
    if joined := counts.get("groups_joined_train"):
        detail = (
            "Scores on this release and the one before cannot be compared. A row joins train if "
            "it shares a picture with train, or if the split settings change."
        )
        yield f"{counted(joined, 'held-out group')} joined train", detail
    if untrained:
        detail = "Its codes are no use for training. --model swaps a real one in."
        yield "The model is an untrained stand-in", detail


def _of_rows(partitions: Sequence[PartitionState]) -> Iterator[BuildWarning]:
    places: dict[str, dict[str, int]] = defaultdict(dict)
    counts: dict[str, int] = defaultdict(int)
    for partition in partitions:
        for receipt in partition.receipts.values():
            for name, found in warnings_in(receipt.summary).items():
                # An older release's receipts also have kinds that a build today would not leave.
                if name in _OF_ROWS:
                    counts[name] += found["rows"]
                    places[name].setdefault(partition.shard.path, found["first"])
    for kind, count in counts.items():
        what, effect = _OF_ROWS[kind]
        see = some([f"{path} (row {row})" for path, row in places[kind].items()])
        yield BuildWarning(
            kind, count, f"{counted(count, 'row')} with {what}", f"See {see}. {effect}"
        )
