"""Keeps back a release that has lost much of its source."""

from collections import Counter
from collections.abc import Sequence

from mm_assets.errors import SourceError
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.rejects import WAYS_OUT, count_by_config, reject_rates, way_out
from mm_assets.store.releases import Release
from mm_assets.wording import counted

_FEWEST_ROWS, _MOST_LOST = 20, 0.5
"""Without `max_reject_fraction`, a config of so many rows may lose this share."""
_UNREAD = "Mend the file, set columns so that it is read, or move it out of the source."


def refuse_losses(
    inputs: Inputs, partitions: Sequence[PartitionState], before: Release | None
) -> None:
    """By the rates that the check `reject_rate` shows, with unread rows counted as rejected.

    `before` is the current release.
    """
    limit, configs = inputs.settings.max_reject_fraction, count_by_config(partitions)
    lines = []
    if not inputs.settings.max_source_shards:
        vanished = _vanished(inputs, partitions, before) if before else {}
        for path, (config, count) in (inputs.source.skipped_rows() | vanished).items():
            counts = configs.setdefault(config, {"rows": 0, "rejected": 0, "reasons": {}})
            counts["rejected"] += count
            counts["reasons"][f"in {path}, which is not read"] = count
        for path, (_, count) in vanished.items() if limit is None else ():
            why = inputs.source.skipped.get(path, "is empty now. Restore it, or delete it.")
            lines.append(f"{path} has {counted(count, 'row')} in the current release, but {why}")
    for partition in partitions:
        # Purged rows are neither accepted nor rejected.
        own = count_by_config([partition])[config := partition.shard.config]
        configs[config]["rows"] += partition.facts.rows - own["rows"] - own["rejected"]
    for config, rate in reject_rates(configs).items():
        rows = configs[config]["rows"] + configs[config]["rejected"]
        usual = _MOST_LOST if rows >= _FEWEST_ROWS else 1
        if rate > (usual if limit is None else limit):
            causes = (+Counter(configs[config]["reasons"])).most_common()
            listed = ", ".join(f"{count:,} {cause}" for cause, count in causes)
            share = f"{rate:.1%} of its {counted(rows, 'row')}"
            advice = way_out(inputs, causes[0][0]) if causes[0][0] in WAYS_OUT else _UNREAD
            lines.append(f"{config} loses {share} ({listed}). {advice}")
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
