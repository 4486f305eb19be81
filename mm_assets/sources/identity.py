"""What a shard's path says: its config, its split, and the addresses of its rows and partitions."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from mm_assets.settings.datasets import DATASET

_WORD = re.compile(r"[^\W\d_]+")
_ENDING = re.compile(
    r"\d-of-\d.*|(\.(parquet|pq|arrow|feather|(nd)?jsonl?|[ct]sv|tar|txt|gz|snappy|zstd))+$"
)
_TRAINING = ("train", "training")
_TEST = "test testing testmini minitest testdev testset testa testb eval evaluation evalset"
_VALIDATION = "validation valid val dev minival valset devset devtest"
_HELD_OUT = {
    **dict.fromkeys([*_TEST.split(), "holdout", "heldout"], "test"),
    **dict.fromkeys(_VALIDATION.split(), "validation"),
}
_FILLERS = {"partial", "split", "set", "data", "dataset", "images", "shards", "part", "mini", "v"}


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


def matches(config: str, globs: Iterable[str]) -> bool:
    # A config's own name always picks it, even if it holds a bracket.
    return any(config == glob or fnmatchcase(config, glob) for glob in globs)


def partition_key(shard: str, number: int) -> str:
    return f"{shard}#{number}" if number else shard


def parse_partition_key(key: str) -> tuple[str, int]:
    """A shard's name ends in a suffix, so never in what a key adds."""
    found = re.fullmatch(r"(.*)#(\d+)", key, re.DOTALL)
    return (found[1], int(found[2])) if found else (key, 0)


def held_out_split(shard: str) -> str | None:
    """The held-out split that the nearest name in its path says it is, if any."""
    claim = next(_claims(shard), None)
    return claim.split if claim and claim.split != "train" else None


def is_held_out(shard: str, source_splits: bool | None) -> bool:
    return source_splits is not False and held_out_split(shard) is not None


def split_named(name: str) -> str | None:
    """The split that a key of a `DatasetDict` surely means, such as `test_sft`."""
    said = _of_file(_words(name))
    return said[0] if said and said[1] else None


def doubtful_split_names(shards: Collection[str]) -> dict[str, str]:
    """The name in a shard's path that holds it out and may not mean to: `blood_test_reports.csv`.

    There is no doubt beside a name that is the same but for a word that means training.
    """
    levels = {}
    for shard in shards:
        claims = list(_claims(shard))
        surely = next((one.split for one in claims if one.sure), "train")
        if claims and not claims[0].sure and surely == "train":
            levels[shard] = claims[0].level
    paths = [shard.split("/") for shard in shards] if levels else []
    names = {("/".join(path[:n]), *_words(name)) for path in paths for n, name in enumerate(path)}

    def has_twin(shard: str) -> bool:
        *folders, name = shard.split("/")[: levels[shard] + 1]
        words = _words(name)
        return any(
            ("/".join(folders), *words[:n], training, *words[n + 1 :]) in names
            for n, word in enumerate(words)
            if word in _HELD_OUT
            for training in _TRAINING
        )

    return {shard: shard.split("/")[n] for shard, n in levels.items() if not has_twin(shard)}


class _NamedSplit(NamedTuple):
    level: int
    """Of the name in the path."""
    split: str
    sure: bool


def _claims(shard: str) -> Iterator[_NamedSplit]:
    """What each name in a path says, nearest to the file first."""
    names = shard.split("/")
    for level, name in reversed(list(enumerate(names))):
        words = _words(name)
        if said := _of_file(words) if level == len(names) - 1 else _of_folder(words):
            yield _NamedSplit(level, *said)


def _of_file(words: list[str]) -> tuple[str, bool] | None:
    held_out = [_HELD_OUT[word] for word in words if word in _HELD_OUT]
    if "train" in words:
        # `train_val.json` holds rows to train on, but `train_station_test.json` may not.
        ends = (end for end, neighbour in (words[:2], words[:-3:-1]) if neighbour != "train")
        apart = [_HELD_OUT[end] for end in ends if end in _HELD_OUT] if held_out else []
        return (apart[-1], False) if apart else ("train", True)
    if held_out:
        return held_out[-1], words[0] in _HELD_OUT or words[-1] in _HELD_OUT
    return _of_folder(words)


def _of_folder(words: list[str]) -> tuple[str, bool] | None:
    """A word in mid-name says nothing, since a config may well be called "Unit test repair"."""
    own = [word for word in words if word not in _FILLERS]
    ends = [*own[-1:], *own[:1]]
    whole = all(word in _HELD_OUT or word in _TRAINING for word in own)
    if whole and any(word in _TRAINING for word in own):
        return "train", True
    return next(((_HELD_OUT[end], whole) for end in ends if end in _HELD_OUT), None)


def _words(name: str) -> list[str]:
    return _WORD.findall(_ENDING.sub("", name.casefold()))
