"""Counts the groups that a release puts on another side of `train` than they were before."""

from contextlib import suppress

import numpy as np

from mm_assets.pipeline.choosing.selection import Selection
from mm_assets.store.contents import Contents
from mm_assets.store.formats.digests import WHOLE, as_digests, joined, ranks
from mm_assets.store.formats.tables import TRAIN, read_table
from mm_assets.store.ledger import PLACEMENT, as_placements
from mm_assets.store.records import Damaged
from mm_assets.store.releases import Release, readable_provenances
from mm_assets.store.store import Store


def count_moves(store: Store, release: Release, selection: Selection) -> dict[str, int]:
    """A held-out group is compared with the latest release that had it; others with the last."""
    earlier, placed = readable_provenances(store), selection.placed
    # A trial that is not current has had no say.
    earlier = [p for p in earlier if not p.summary["partial"]] or earlier
    one_ledger = all(
        p.ledger and p.ledger[0].name.startswith(selection.ledger.folder) for p in earlier
    )
    moves = {"groups_left_train": 0, "groups_joined_train": 0}
    if not earlier or (one_ledger and not placed.by_a_name and not placed.moves_to_train):
        return moves
    tables = (read_table(store, one.files["samples"], ["prompt_id"]) for one in release.partitions)
    groups = joined((as_digests(table[0], WHOLE) for table in tables), WHOLE)[selection.kept]
    held_out = placed.splits[selection.kept] > TRAIN
    for provenance in earlier:
        with suppress(Damaged):
            listed = Contents(store, provenance.release).listed(["prompt_id"])
            before = joined((as_placements(table) for _, table in listed), PLACEMENT)
            (now, then), count = ranks(groups, before["unit"])
            had, held, holds, trains = np.zeros((4, count), np.bool_)
            had[then] = held[then[before["split"] > TRAIN]] = True
            holds[now[held_out]] = trains[now[~held_out]] = True
            moves["groups_left_train"] += int((holds & had & ~held).sum())
            moves["groups_joined_train"] += int((trains & held).sum())
            # New rows in `train` are the usual case, and no reason to read every older release.
            groups, held_out = groups[rest := held_out & ~had[now]], held_out[rest]
        if not len(groups):
            break
    return moves
