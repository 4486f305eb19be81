"""The record that says which tokenizer, encoder or teacher a cache was made with."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict

from mm_assets.io.digests import digest_json


class Contract(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: str
    """Such as `tokenizer`, `encoder` or `teacher`."""
    identity: dict[str, Any]
    """All that decides the bytes of the cache, and nothing else. Plain JSON."""
    details: dict[str, Any]
    """Provenance outside the hash: model id, revision, class name, embedding sizes."""

    @cached_property
    def fingerprint(self) -> str:
        return digest_json(self.identity)


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The dotted name, old value and new value of each leaf that differs."""
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name), new.get(name)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            yield from ((f"{name}.{leaf}", a, b) for leaf, a, b in differences(before, after))
        elif before != after:
            yield name, before, after
