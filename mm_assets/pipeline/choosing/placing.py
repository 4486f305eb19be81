"""Gives each sample its split, from names, earlier placements and a draw. It reads no file."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mm_assets.pipeline.choosing.draw import Draw
from mm_assets.pipeline.splits import Ranked, Units, either
from mm_assets.settings import Settings
from mm_assets.store.formats.digests import WHOLE
from mm_assets.store.formats.tables import NO_SPLIT, TRAIN
from mm_assets.store.ledger import PLACEMENT

_STEP = 1 << 20
_NONE = np.empty(0, WHOLE)
_FEWEST_SEARCHES, _MOST_SEARCHES, _SAMPLES_SEARCHED = 12, 64, 2_000_000
"""Each reads every sample to follow chains of copies one link further, so large stores get few."""


@dataclass(frozen=True)
class Links:
    """What ties samples together, beyond their prompts."""

    owners: np.ndarray
    pictures: np.ndarray
    """A sample for each use of a picture, and the prompt that the picture would be alone."""
    search: Callable[[np.ndarray], np.ndarray]
    """Gives pairs of samples, (2, pairs), that connect the given ones with all their copies."""


@dataclass(frozen=True)
class Placements:
    splits: np.ndarray
    """Each sample's code. One that is not in the draw has a split only if its cluster has."""
    entries: np.ndarray
    """The placements that make them stick, and that the ledger lacks."""
    by_a_name: bool
    """Whether a name gave any its split, now or earlier."""
    moves_to_train: bool
    """Whether any of the entries takes back what the ledger held out."""
    followers: int
    """Samples that are held out because another row of their group is under such a name."""


def place(
    units: Units,
    ledger: np.ndarray,
    inherited: np.ndarray,
    settings: Settings,
    in_draw: np.ndarray,
    links: Links | None = None,
) -> Placements:
    """`inherited` are further placements, which count after the ledger's, and join it.

    With `links`, no drawn sample is connected with one that is, or ever was, in `train`.
    """
    owners, pictures = (links.owners, links.pictures) if links else (np.empty(0, int), _NONE)
    ranked = Ranked(units, ledger, inherited["unit"], pictures)
    (handed, shown), unit, prompt = ranked.others, ranked.unit, ranked.prompt
    handed_down, handed_names = (
        (handed[chosen], inherited["split"][chosen])
        for chosen in (~inherited["named"], inherited["named"])
    )
    once_named = either(ranked.ever_named(), ranked.lowest(handed_names)[ranked.worded])
    given = either(ranked.by_name, np.where(units.follows, once_named, NO_SPLIT))
    known = either(ranked.drawn, ranked.lowest(handed_down))
    draw = Draw(units, ranked, in_draw, settings)
    if links:
        known[handed_down[0][handed_down[1] == TRAIN]] = TRAIN
        edges = [np.stack([prompt[owners], shown]), np.stack([unit, prompt])[:, unit != prompt]]
        codes = _apart_from_train(draw, ranked, given, known, edges, links.search)
    else:
        codes = draw.fill(either(given, either(known[unit], known[prompt])), prompt)
        codes = either(codes, ranked.first(prompt[in_draw], codes[in_draw])[prompt])

    own = np.where(given == NO_SPLIT, codes, NO_SPLIT)
    drawn = ranked.lowest((unit, own), (prompt, own), (shown, own[owners]), handed_down)
    drawn = np.where((drawn > TRAIN) & (known > TRAIN), known, drawn)
    named = ranked.lowest((ranked.worded, given), handed_names)
    taken_back = (drawn == TRAIN) & (ranked.drawn > TRAIN) & bool(links)
    drawn[(ranked.drawn != NO_SPLIT) & ~taken_back] = NO_SPLIT
    named[ranked.once_named != NO_SPLIT] = NO_SPLIT
    numbers = (unit, prompt, ranked.worded, handed, shown)
    digests = (units.unit, units.prompt, units.worded, inherited["unit"], pictures)
    sources = {id(pair[1]): pair for pair in zip(numbers, digests, strict=True)}
    return Placements(
        codes,
        _as_entries([drawn, named], list(sources.values())),
        by_a_name=bool((given != NO_SPLIT).any()),
        moves_to_train=bool(taken_back.any()),
        followers=int(((ranked.by_name != NO_SPLIT) & (ranked.by_name != units.named)).sum()),
    )


def _apart_from_train(
    draw: Draw,
    ranked: Ranked,
    given: np.ndarray,
    known: np.ndarray,
    edges: list[np.ndarray],
    search: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Draws, looks for the copies of what it drew, and draws again until it finds no more.

    `edges` are pairs of ranks. Near-copies are costly to find, so only held-out samples' are.
    """
    searched, own = given != NO_SPLIT, either(known[ranked.unit], known[ranked.prompt])
    searches = np.clip(_SAMPLES_SEARCHED // max(len(given), 1), _FEWEST_SEARCHES, _MOST_SEARCHES)
    for attempt in range(searches + 1):
        clusters = _clusters(ranked.count, np.concatenate(edges, axis=1))
        cluster, placed = clusters[ranked.prompt], ranked.lowest((clusters, known))
        if not attempt:
            common = draw.large(cluster, np.ones_like(searched))
        # Few copies in `train` are ever found, so a cluster that is held out would seem unusual.
        placed[clusters[common]] = placed[draw.large(cluster, own == NO_SPLIT)] = TRAIN
        if attempt == searches:
            placed[cluster[~searched]] = TRAIN
        # Only `train` takes a sample from its split: `test` and `validation` may be connected.
        fixed = placed[cluster]
        fixed = either(given, np.where(fixed == TRAIN, TRAIN, either(own, fixed)))
        codes = _whole(draw.fill(fixed, cluster), given, cluster, ranked)
        if not (wanted := (codes > TRAIN) & ~searched).any():
            break
        if attempt:  # Clusters have been turned down, so those next in line are searched too.
            ahead = draw.fill(fixed, cluster, times=min(attempt + 1, 4))
            wanted |= (_whole(ahead, given, cluster, ranked) > TRAIN) & ~searched
        searched |= wanted
        found = ranked.prompt[search(np.flatnonzero(wanted))]
        edges.append(found := found[:, clusters[found[0]] != clusters[found[1]]])
        if not found.size:
            break
    return codes


def _whole(codes: np.ndarray, given: np.ndarray, cluster: np.ndarray, ranked: Ranked) -> np.ndarray:
    """With their clusters' codes for the samples that are not in the draw."""
    drawn = given == NO_SPLIT
    return either(codes, ranked.lowest((cluster[drawn], codes[drawn]))[cluster])


def _clusters(count: int, edges: np.ndarray) -> np.ndarray:
    """For each rank, the lowest that the edges connect it with."""
    lowest = np.arange(count, dtype=np.uint32)
    if edges.size:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        nodes, ends = np.unique(edges.ravel(), return_inverse=True)
        pairs = tuple(ends.reshape(2, -1))
        graph = coo_array((np.ones(edges.shape[1], np.bool_), pairs), (len(nodes), len(nodes)))
        parts = connected_components(graph, directed=False)[1]
        lowest[nodes] = nodes[np.unique(parts, return_index=True)[1]][parts]
    return lowest


def _as_entries(
    tables: list[np.ndarray], sources: list[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """The tables are of drawn splits and of named ones. Each source has ranks and their digests."""
    sizes = [int((table != NO_SPLIT).sum()) for table in tables]
    entries = np.empty(sum(sizes), PLACEMENT)
    for named, (table, own) in enumerate(zip(tables, np.split(entries, sizes[:1]), strict=True)):
        has = table != NO_SPLIT
        own["split"], own["named"], places = table[has], named, has.cumsum(dtype=np.uint32) - 1
        for numbers, digests in sources if len(own) else ():
            for part in (slice(start, start + _STEP) for start in range(0, len(numbers), _STEP)):
                chosen = has[numbers[part]]
                own["unit"][places[numbers[part][chosen]]] = digests[part][chosen]
    return entries
