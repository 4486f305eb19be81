"""Keeps back a release that has lost much of its source."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from mm_assets.errors import SourceError
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.rejects import WAYS_OUT, count_by_config
from mm_assets.store.releases import Release
from mm_assets.wording import counted

_FEWEST_ROWS, _MOST_LOST = 20, 0.5
"""Without `max_reject_fraction`, a config of so many rows may lose this share."""
_UNREAD = "Mend the file, set columns so that it is read, or move it out of the source."


def refuse_losses(
    inputs: Inputs, partitions: Sequence[PartitionState], before: Release | None
) -> None:
    """`before` is the current release."""
    limit, rows = inputs.settings.max_reject_fraction, Counter[str]()
    lost: dict[str, Counter[str]] = defaultdict(Counter)
    for partition in partitions:
        rows[partition.shard.config] += partition.facts.rows
    for config, counts in count_by_config(partitions).items():
        lost[config].update(counts["reasons"])
    lines = []
    if not inputs.settings.max_source_shards:
        vanished = _vanished(inputs, partitions, before) if before else {}
        for path, (config, count) in (inputs.source.skipped_rows() | vanished).items():
            rows[config] += count
            lost[config] += Counter({f"in {path}, which is not read": count})
        for path, (_, count) in vanished.items() if limit is None else ():
            why = inputs.source.skipped.get(path, "is empty now. Restore it, or delete it.")
            lines.append(f"{path} has {counted(count, 'row')} in the current release, but {why}")
    for config, causes in lost.items():
        usual = _MOST_LOST if rows[config] >= _FEWEST_ROWS else 1
        if causes and causes.total() / rows[config] > (usual if limit is None else limit):
            listed = ", ".join(f"{count:,} {cause}" for cause, count in causes.most_common())
            share = f"{causes.total() / rows[config]:.1%} of its {counted(rows[config], 'row')}"
            way_out = WAYS_OUT.get(causes.most_common()[0][0], _UNREAD)
            lines.append(f"{config} loses {share} ({listed}). {way_out}")
    if lines:
        allowed = "Set" if limit is None else f"It may lose {limit:.1%}. Raise"
        ending = f"No release was published. {allowed} max_reject_fraction to accept such a loss."
        raise SourceError("\n".join([*lines, ending]))


def _vanished(
    inputs: Inputs, partitions: Sequence[PartitionState], before: Release
) -> dict[str, tuple[str, int]]:
    """The released shards that are still there and give no row: each one's config and old rows."""
    read, skipped = {one.shard.path for one in partitions if one.facts.rows}, inputs.source.skipped
    # A shard that has been compressed is skipped under a longer name.
    paths = {path.rpartition(".")[0]: path for path in skipped}
    paths |= {path: path for path in (*skipped, *(one.shard.path for one in partitions))}
    found: dict[str, tuple[str, int]] = {}
    for partition in before.partitions:
        if partition.rows and partition.shard not in read and (path := paths.get(partition.shard)):
            found[path] = (partition.config, found.get(path, ("", 0))[1] + partition.rows)
    return found
