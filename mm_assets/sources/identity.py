"""What a shard's path says: its config, its split, and the addresses of its rows and partitions."""

import hashlib
import re
from collections.abc import Collection

from mm_assets.settings.datasets import DATASET

_WORD = re.compile(r"[^\W\d_]+")
_SPLIT_NAMES = {
    "train": "train",
    "test": "test",
    **dict.fromkeys(("validation", "val", "dev"), "validation"),
}


def sample_id(config: str, shard: str, row: int) -> str:
    return hashlib.sha256(f"{config}\0{shard}\0{row}".encode()).hexdigest()[:24]


def split_score(group_id: str) -> float:
    return int(group_id[:16], 16) / 2**64


def prefix_of(dataset: str) -> str:
    return "" if dataset == DATASET else f"{dataset}:"


def dataset_of(shard: str, datasets: Collection[str]) -> str:
    name, colon, _ = shard.partition(":")
    return name if colon and name in datasets else DATASET


def config_of(shard: str, dataset: str = DATASET) -> str:
    return shard.partition("/")[0] if "/" in shard else dataset


def partition_key(shard: str, number: int) -> str:
    return f"{shard}#{number}" if number else shard


def parse_partition_key(key: str) -> tuple[str, int]:
    """A shard's name ends in a suffix, so never in what a key adds."""
    found = re.fullmatch(r"(.*)#(\d+)", key, re.DOTALL)
    return (found[1], int(found[2])) if found else (key, 0)


def has_split_word_inside(shard: str) -> bool:
    """Whether only a middle word of a file's name is a split's, as in `blood_test_reports.csv`."""
    stem = re.sub(r"\d-of-\d|\.\w+(\.gz)?$", "", shard.casefold().rpartition("/")[2])
    named = [word in _SPLIT_NAMES for word in _WORD.findall(stem)]
    return any(named) and not (named[0] or named[-1])


def held_out_split(shard: str) -> str | None:
    """The held-out split that the nearest name in its path says it is, if any.

    A word of the file's name counts, but only a folder's whole name, since a config may well be
    called "Unit test repair". A file such as `train_val.json` holds rows to train on.
    """
    *folders, name = shard.casefold().split("/")
    words = _WORD.findall(name)
    nearest_first = ["train"] if "train" in words else [*words[::-1], *folders[::-1]]
    split = next((_SPLIT_NAMES[word] for word in nearest_first if word in _SPLIT_NAMES), None)
    return None if split == "train" else split
