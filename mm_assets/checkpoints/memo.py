"""Facts about a checkpoint that are remembered between processes, for as long as its files last."""

from collections.abc import Callable
from typing import Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.io.digests import Memo

_VERSION = 3
"""Raise it when anything that is remembered would come out differently."""


def remember(checkpoint: Checkpoint, memo: Memo, what: Any, compute: Callable[[], Any]) -> Any:
    def checked() -> Any:
        checkpoint.files.require_unchanged()
        value = compute()
        checkpoint.files.require_unchanged()
        return value

    return memo.remember(_key(checkpoint, what), checked)


def is_remembered(checkpoint: Checkpoint, memo: Memo, what: Any) -> bool:
    return memo.get(_key(checkpoint, what)) is not None


def _key(checkpoint: Checkpoint, what: Any) -> list[Any]:
    return ["checkpoint", _VERSION, checkpoint.files.state(), what]
