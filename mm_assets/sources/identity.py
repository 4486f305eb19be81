"""The ids of samples and groups, which depend on neither the machine nor the settings."""

import hashlib
from collections.abc import Iterable


def sample_id(config: str, shard: str, row: int) -> str:
    return hashlib.sha256(f"{config}\0{shard}\0{row}".encode()).hexdigest()[:24]


def group_id(config: str, question: str, image_digests: Iterable[str]) -> str:
    """`image_digests` are the hex SHA-256 of the question's images, in reference order."""
    wording = " ".join(question.split()).casefold()
    parts = [config.encode(), wording.encode(), *map(bytes.fromhex, image_digests)]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def images_group_id(config: str, question: str, image_digests: Iterable[str]) -> str:
    """The group that ignores wording, unless wording is all that the question has."""
    digests = list(image_digests)
    return group_id(config, "" if digests else question, digests)


def split_score(group_id: str) -> float:
    return int(group_id[:16], 16) / 2**64


def config_of(shard: str) -> str:
    return shard.partition("/")[0] if "/" in shard else "default"
