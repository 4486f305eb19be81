"""A receipt says that a piece of work is done, what went in, what came out and who did it."""

from datetime import datetime
from functools import cached_property
from typing import Any

from pydantic import Field

from mm_assets.io.digests import digest_json
from mm_assets.store.records import FileRef, StoreRecord
from mm_assets.wording import WITHHELD

ENTRIES = "_entries"
"""After the kind of its contract, it names a model stage's one output."""


class TaskSpec(StoreRecord):
    """All that decides a stage's output. No location, time or worker count belongs here."""

    stage: str
    version: int
    """Of the stage's code. Raise it whenever the same inputs would give another output."""
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    inputs: dict[str, str]

    @cached_property
    def key(self) -> str:
        return digest_json([self.stage, self.version, self.settings, self.inputs])

    def reading(self, **changes: str | None) -> "TaskSpec":
        """With other inputs. None takes one away."""
        inputs = {name: one for name, one in {**self.inputs, **changes}.items() if one is not None}
        return TaskSpec(
            stage=self.stage, version=self.version, settings=self.settings, inputs=inputs
        )


class RunInfo(StoreRecord):
    run_id: str
    finished_at: datetime
    seconds: float
    host: str
    device: str
    versions: dict[str, str]

    def without_host(self) -> "RunInfo":
        return self.model_copy(update={"host": WITHHELD})


class ReferencesRecord(StoreRecord):
    """Where the entries of a table lie. Unlike a receipt, it is replaced when they move."""

    entries: FileRef
    contract: str
    outputs: dict[str, tuple[str, list[int]]]
    """The safetensors type and the shape of one row."""
    segments: list[FileRef]
    places: FileRef
    """For each output of each entry, a number among `segments` and an offset."""

    def files(self) -> list[FileRef]:
        return [self.places, *self.segments]


class Receipt(StoreRecord):
    spec: TaskSpec = Field(validation_alias="work", serialization_alias="work")
    outputs: dict[str, FileRef]
    summary: dict[str, Any]
    run_info: RunInfo = Field(validation_alias="maker", serialization_alias="maker")

    @property
    def entries(self) -> FileRef | None:
        """A model stage's table of entries."""
        return next((file for name, file in self.outputs.items() if name.endswith(ENTRIES)), None)

    @cached_property
    def data_version(self) -> str:
        """Changes when the content does, and not when the same content is made again."""
        digests = {name: file.sha256 for name, file in self.outputs.items()}
        return digest_json(digests or self.spec.inputs)[:16]
