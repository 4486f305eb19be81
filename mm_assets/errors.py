"""Failures that a user can mend. Any other exception is a bug, and keeps its traceback."""

CHANGED = "changed during the build. Build again once it is still"
"""Follows the name of a file that is not what was planned."""


class MMAssetsError(Exception):
    """Bad input or state. The message names the cause and the way out, and is all that is shown."""


class SettingsError(MMAssetsError):
    """A setting or an argument is unknown, or has an impossible value."""


class SourceError(MMAssetsError):
    """The source as a whole cannot be used."""


class ShardError(MMAssetsError):
    """One shard cannot be used. The other shards still build."""


class ModelError(MMAssetsError):
    """A checkpoint is unreachable, incomplete, or not the one that a cache was made for."""


class StoreError(MMAssetsError):
    """The store is missing, busy, damaged, or in a newer format."""


class WorkerError(MMAssetsError):
    """A device or a worker is missing, unfit for the work, or died."""


class RowRejected(Exception):
    """A row breaks a rule of the contract. It is recorded, and the build goes on."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail
