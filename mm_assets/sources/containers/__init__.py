"""File formats. Each streams records, and knows nothing of what their fields mean.

For a new one, subclass `Container`, implement `records`, and add its suffixes to `_CONTAINERS`.
Give records a `mark` wherever reading can resume, so that partitions need not start from the top.
"""

import re
from importlib import import_module

from mm_assets.sources.containers.base import Container

CAPTIONS = "*.txt"
"""Ends the name of the shard that a folder of pictures with a caption each is."""

# By name, so that a build with nothing to do loads no parser.
_CONTAINERS = {
    r"parquet|pq": "parquet.Parquet",
    r"arrow|feather": "arrow.Arrow",
    r"(jsonl|ndjson)(\.gz)?": "json_text.JsonLines",
    r"json(\.gz)?": "json_array.JsonArray",
    r"(csv|tsv)(\.gz)?": "delimited.Delimited",
    r"tar(\.gz)?": "webdataset.WebDataset",
}
_DATA = re.compile(rf"\.({'|'.join(_CONTAINERS)})(\.(gz|bz2|xz|zst|zstd|lz4|zip))?$", re.I)
_ARCHIVES = r"zip|7z|rar|tgz|tbz2?|txz"
_UNREAD = re.compile(
    rf"\.({_ARCHIVES}|gz|bz2|xz|zstd?|lz4|xls[xmb]?|ods|numbers|avro|orc|tfrecords?|h5|hdf5|mds"
    r"|lance|mdb|sqlite3?|duckdb|pkl|pickle|msgpack)(\.\d+|[.-]part\w*|-\d+-of-\d+)?$",
    re.I,
)


def is_data(path: str) -> bool:
    """Whether its name says that a file may hold rows, in a compression that is read or not."""
    return _DATA.search(path) is not None


def looks_like_data(path: str) -> bool:
    """Such a file is read, or else it is named as skipped."""
    return is_data(path) or _UNREAD.search(path) is not None


def is_archive(path: str) -> bool:
    return re.search(rf"\.({_ARCHIVES}|tar(\.\w+)?)$", path, re.I) is not None


def is_always_a_shard(path: str) -> bool:
    """Such a file fails the build if it cannot be read. Any other may be skipped as a stray."""
    return path.lower().endswith((".parquet", ".jsonl", ".ndjson"))


def container_of(path: str) -> type[Container] | None:
    path = f"{path}.jsonl" if path.endswith(CAPTIONS) else path
    for suffixes, home in _CONTAINERS.items():
        if re.search(rf"\.({suffixes})$", path, re.I):
            module, name = home.split(".")
            return getattr(import_module(f"{__name__}.{module}"), name)
    return None
