"""Which rows a user has asked to see."""

from dataclasses import dataclass

from mm_assets.errors import SettingsError
from mm_assets.report.subject import Subject
from mm_assets.store.formats.tables import SPLITS
from mm_assets.wording import some

_LONGEST_TEXT = 1000


@dataclass(frozen=True)
class Choice:
    """A row must fit all that is given."""

    text: str | None = None
    ids: tuple[str, ...] = ()
    dataset: str | None = None
    config: str | None = None
    split: str | None = None
    shard: str | None = None
    """A path, or a partition's key."""
    row: int | None = None
    reason: str | None = None
    where: str | None = None

    def given(self) -> dict[str, str | int]:
        named = vars(self) | {"ids": " or ".join(self.ids)}
        return {name: value for name, value in named.items() if value not in (None, "")}

    def __bool__(self) -> bool:
        return bool(self.given())

    def __str__(self) -> str:
        return ", ".join(f"{name} {value!r}" for name, value in self.given().items())

    def require_known(self, subject: Subject) -> None:
        if len(self.text or "") > _LONGEST_TEXT:
            raise SettingsError(f"Search for at most {_LONGEST_TEXT:,} characters.")
        shards = [partition.shard for partition in subject.validated]
        keys = [partition.key for partition in subject.validated]
        for name, known in (
            ("dataset", sorted({shard.dataset for shard in shards})),
            ("config", sorted({shard.config for shard in shards})),
            ("split", SPLITS),
            ("shard", [] if self.shard in keys else sorted({shard.path for shard in shards})),
        ):
            if known and (value := getattr(self, name)) and value not in known:
                raise SettingsError(f"There is no {name} {value!r}, only {some(known, 10)}.")
