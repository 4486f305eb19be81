"""What a trainer needs to know of an opened cache, beyond what the manual offers."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mm_assets.errors import SettingsError
from mm_assets.io.digests import digest_bytes
from mm_assets.reader.cache import Cache
from mm_assets.settings.fields import CAPS
from mm_assets.store.contract import Contract
from mm_assets.store.formats.tables import read_table, stream_tables
from mm_assets.store.formats.tokens import Tokens
from mm_assets.store.pins import write_pin
from mm_assets.store.releases import Partition


def contracts_of(cache: Cache) -> Mapping[str, Contract]:
    return cache._provenance.contracts


def fingerprints(cache: Cache) -> dict[str, str]:
    return {kind: contract.fingerprint for kind, contract in contracts_of(cache).items()}


def long_edge_cap(cache: Cache) -> int | None:
    """The longest edge that `legacy_cap_qwen` leaves a picture, if that is the cache's profile."""
    settings = cache._provenance.settings
    if settings["profile"] != "legacy_cap_qwen":
        return None
    return max(cap for cap in CAPS if cap <= settings["max_long_edge"])


def selection_digest(cache: Cache) -> str:
    """Of which of the release's samples it has, in their order."""
    return digest_bytes(cache._listed.ids[cache._rows].tobytes())[:16]


def media_counts(cache: Cache) -> np.ndarray:
    """(samples, 2): pictures, then clips."""
    counts = read_table(cache._store, cache._record.manifest, ["images", "videos"])
    return np.stack([column.to_numpy()[cache._rows] for column in counts.columns], axis=1)


def clip_seconds(cache: Cache) -> np.ndarray:
    """The mean length of its clips, for each sample of the whole release that has any."""
    table = read_table(cache._store, cache._record.manifest, ["videos", "video_seconds"])
    counts, seconds = (table[name].to_numpy() for name in ("videos", "video_seconds"))
    return seconds[counts > 0] / counts[counts > 0]


def clip_frames(cache: Cache, item: Mapping[str, Any], index: int) -> Iterator[np.ndarray]:
    """`cache.videos(item)[index]`, one frame at a time."""
    with cache._source_files() as files:
        yield from files.frames(item, index)


def has_clips(cache: Cache) -> bool:
    """Of its whole release."""
    return len(clip_seconds(cache)) > 0


def rejected_lengths(cache: Cache) -> np.ndarray:
    """Of the prompt with the rejected reply; 0 for a sample that is no pair."""
    tokenizer, lengths = contracts_of(cache)["tokenizer"].identity, np.zeros_like(cache.lengths)
    for partition, members, places in _by_partition(cache):
        file = cache._store.checked(partition.files["tokens"])
        lengths[members] = Tokens(file, tokenizer).rejected_lengths()[places]
    return lengths


def prompts_alone(cache: Cache) -> np.ndarray:
    """Whether each sample is a prompt with no reply."""
    alone = np.zeros(len(cache), np.bool_)
    for partition, members, places in _by_partition(cache):
        if partition.layout == "prompt_only":
            alone[members] = True
        elif partition.source_split:  # No other file may have such rows, so none is read.
            taught = read_table(cache._store, partition.files["samples"], ["supervised_tokens"])
            alone[members] = taught[0].to_numpy()[places] == 0
    return alone


def metadata_names(cache: Cache) -> list[str]:
    """The fields that any sample of its whole release has."""
    pieces = stream_tables(cache._store, cache._record.manifest, ["metadata"])
    records = (json.loads(text) for piece in pieces for text in piece[0].unique().to_pylist())
    return list(dict.fromkeys(name for record in records for name in record))


def _by_partition(cache: Cache) -> Iterator[tuple[Partition, np.ndarray, np.ndarray]]:
    """Each with its samples' indexes in the cache, and in the partition."""
    places = cache._listed.places[cache._rows]
    order = np.argsort(places[:, 0], kind="stable")
    numbers, starts = np.unique(places[order, 0], return_index=True)
    for number, members in zip(numbers, np.split(order, starts[1:]), strict=False):
        yield cache._record.partitions[number], members, places[members, 1]


def on_release(cache: Cache, release: str) -> Cache:
    """As `open_cache` opened this one, but on another release of its store."""
    if cache._filters is None:
        raise SettingsError(
            f"A selection from release {cache.release} cannot be moved to {release}. Give "
            f'open_cache release="{release}", and select again.'
        )
    return Cache(cache._store, release, *cache._filters, cache._moved)


def pin_release(cache: Cache, name: str) -> None:
    write_pin(cache._store, name, cache.release)
