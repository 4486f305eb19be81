"""What a build accepts, though its owner may not have meant it. Opens no file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mm_assets.pipeline.inputs import Chain
from mm_assets.sources.records import RowDoubt
from mm_assets.wording import counted, some

_HELD_OUT_NAMES = {"test", "validation", "val", "dev"}
_OF_ROWS: dict[RowDoubt, tuple[str, str]] = {
    "unreferenced_picture": (
        "a question picture that nothing refers to",
        "The model is not shown that picture.",
    ),
    "stray_marker": (
        "an <image_start> or <image> that is no reference",
        "The marker is trained on as text, and no picture takes its place.",
    ),
}


@dataclass(frozen=True)
class Doubt:
    kind: str
    count: int
    """Of rows, shards or files, as the title says."""
    title: str
    detail: str


def doubts(chains: Sequence[Chain], skipped: Sequence[str]) -> list[Doubt]:
    """`skipped` is `Source.skipped`. Rows count once their shard is validated."""
    found = list(_of_rows(chains))
    if named := [chain.shard.path for chain in chains if _named_held_out(chain.shard.path)]:
        title = f"{counted(len(named), 'shard')} named like held-out data"
        detail = (
            f"A source's own splits are ignored, so train draws on {some(named)} like any other "
            "shard. To keep such rows out, move the files or pick configs with the setting include."
        )
        found.append(Doubt("held_out_name", len(named), title, detail))
    if skipped:
        title = f"{counted(len(skipped), 'data file')} skipped"
        detail = (
            f"Only .parquet, .jsonl and .ndjson files are read, and not {some(skipped)}. "
            "Unpack or convert what holds rows, and move the rest out of the source."
        )
        found.append(Doubt("skipped_file", len(skipped), title, detail))
    return found


def _of_rows(chains: Sequence[Chain]) -> Iterator[Doubt]:
    by_shard = {
        chain.shard.path: receipt.summary.get("doubts", {})
        for chain in chains
        if (receipt := chain.receipts.get("validated_rows"))
    }
    for kind, (what, effect) in _OF_ROWS.items():
        shards = {path: found[kind] for path, found in by_shard.items() if kind in found}
        if count := sum(found["rows"] for found in shards.values()):
            places = some([f"{path} (row {found['first']})" for path, found in shards.items()])
            detail = (
                f"{effect} A reference is written <image_start>[problem_image_1]<image_end>. "
                f"See {places}."
            )
            yield Doubt(kind, count, f"{counted(count, 'row')} with {what}", detail)


def _named_held_out(path: str) -> bool:
    """A folder's whole name counts, since a config may well be called "Unit test repair"."""
    *folders, name = path.casefold().split("/")
    return not _HELD_OUT_NAMES.isdisjoint([*folders, *re.findall(r"[^\W\d_]+", name)])
