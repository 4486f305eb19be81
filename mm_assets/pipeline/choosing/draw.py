"""Draws held-out splits, a cluster at a time.

A *cluster* is the samples that must share a split: those of one prompt or, when rows are placed by
their pictures, all that copies of pictures and questions connect.
"""

import numpy as np

from mm_assets.pipeline.splits import Ranked, Units, either
from mm_assets.settings import Settings
from mm_assets.store.formats.tables import NO_SPLIT, SPLITS, TRAIN

_HELD_OUT = ("test", "validation")
_SPARE_UNITS = 64
"""A cluster is drawn whole, so one may have this many units however few a split wants."""
_FEW_ROWS = 8


class Draw:
    def __init__(
        self, units: Units, ranked: Ranked, in_draw: np.ndarray, settings: Settings
    ) -> None:
        self._unit, self._count, self._settings = ranked.unit, ranked.count, settings
        self._provided = [split for code, split in enumerate(SPLITS) if code in units.named]
        # A unit's digest starts with its score, so this is score order.
        order = np.argsort(units.config.astype(np.int64) << 32 | ranked.unit, kind="stable")
        order = order.astype(np.uint32)
        order = order[in_draw[order]]
        edges = np.flatnonzero(np.diff(units.config[order])) + 1
        self._configs = list(filter(len, np.split(order, edges)))

    def large(self, cluster: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """The clusters whose `counted` rows are so much of a config that they belong in `train`."""
        found = [np.empty(0, cluster.dtype)]
        for rows in self._configs:
            sizes = np.unique(cluster[rows], return_counts=True)[1]
            unusual = max(len(rows) / 20, 4 * np.quantile(sizes, 0.5, method="lower"))
            clusters, sizes = np.unique(cluster[rows[counted[rows]]], return_counts=True)
            found.append(clusters[sizes > max(_FEW_ROWS, min(len(rows) / 3, unusual))])
        return np.concatenate(found)

    def fill(self, codes: np.ndarray, cluster: np.ndarray, times: int = 1) -> np.ndarray:
        """`codes`, in which new clusters make up what each config's `test` and `validation` lack.

        With `times`, the splits are that many times as large as the settings ask.
        """
        codes, drawn = codes.copy(), np.full(self._count, NO_SPLIT, np.int8)
        sizes = np.zeros(self._count, np.uint32)
        for rows in self._configs:
            np.add.at(sizes, cluster[self._one_of_each_unit(rows)], np.uint32(1))
        for rows in self._configs:
            codes[rows] = either(codes[rows], drawn[cluster[rows]])
            units = self._one_of_each_unit(rows)
            held = np.bincount(codes[units] + 1, minlength=len(SPLITS) + 1)[1:]
            wanted = {split: self._target(split, len(units)) for split in _HELD_OUT}
            new = cluster[units[codes[units] == NO_SPLIT]]
            fits = sizes[new] <= max(_SPARE_UNITS, *wanted.values())
            if not held[TRAIN] and len(new) and fits.all():
                fits = new != new[-1]
            new = new[fits]
            drawn[cluster[rows[codes[rows] == NO_SPLIT]]] = TRAIN
            for split, target in wanted.items():
                code = SPLITS.index(split)
                drawn[taken := _leading(new, times * target - held[code])] = code
                new = new[~np.isin(new, taken)]
            codes[rows] = either(codes[rows], drawn[cluster[rows]])
        return codes

    def _one_of_each_unit(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.append(True, np.diff(self._unit[rows]) != 0)]

    def _target(self, split: str, units: int) -> int:
        fraction, least, most = self._settings.pick(
            f"{split}_fraction", f"min_{split}_groups", f"max_{split}_groups"
        ).values()
        if not fraction or split in self._provided:
            return 0
        return min(max(round(units * fraction), least), most)


def _leading(clusters: np.ndarray, wanted: int) -> np.ndarray:
    """The first that have `wanted` units between them. `clusters` has the cluster of each unit."""
    early = clusters[np.isin(clusters, clusters[: max(0, wanted)])]
    found, first, sizes = np.unique(early, return_index=True, return_counts=True)
    order = np.argsort(first)
    return found[order][sizes[order].cumsum() - sizes[order] < wanted]
