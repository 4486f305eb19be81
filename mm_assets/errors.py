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


class ShardChanged(ShardError):
    """A file of the source no longer has the bytes that were recorded for it."""

    def __str__(self) -> str:
        return f"{self.args[0]} {CHANGED}."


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


class working_on:
    """Makes a crash name the shard or row that it happened at. The innermost place is kept.

    Not a generator, which would cost a short row as much as parsing it does.
    """

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not isinstance(error, Exception) or isinstance(error, MMAssetsError | RowRejected):
            return
        if isinstance(error, MemoryError):
            raise ShardError(
                f"Memory ran out at {self._place}. Give the build more, or lower max_image_pixels "
                "or max_text_characters so that such a row is rejected."
            ) from error
        if not any(note.startswith("At ") for note in getattr(error, "__notes__", ())):
            error.add_note(f"At {self._place}.")
