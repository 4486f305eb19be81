"""What a release says of itself. The reader and the audit follow this, and not today's code."""

from mm_assets.store.records import StoreRecord


class StageSpec(StoreRecord):
    name: str
    after: str | None = None
    contract: str | None = None
    takes: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    """The outputs of `after` that it reads. With none, it takes over all of that one's inputs."""


class FeatureSet(StoreRecord):
    """What one model made for each row of a table, and where a partition lists it."""

    stage: str
    contract: str
    table: str
    key_column: str
    rows_column: str
    outputs: dict[str, tuple[str, list[int]]]
    """The safetensors type and the shape of one row."""
    ragged: bool = False
    """Whether an entry may have other rows than `rows_column` says."""
    entries: str | None = None
    """Which of a partition's files is the table of entries. Formats 1 and 2 have none."""


class Credit(StoreRecord):
    """Of a dataset."""

    weight: float = 1.0
    license: str | None = None
    url: str | None = None
    citation: str | None = None


class Description(StoreRecord):
    stages: list[StageSpec]
    """That each partition has been through, in order."""
    tables: dict[str, list[str]]
    """The columns of each table."""
    id_scheme: str
    feature_sets: dict[str, FeatureSet]
    manifest_reads: list[str]
    """The tables of each partition that the manifest was made from."""
    ledger_settings: list[str]
    """The settings whose values name its ledger."""


ID_SCHEME = "sha256-of-config-shard-row"
