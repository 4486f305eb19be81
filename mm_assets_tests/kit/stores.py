"""Small built stores to copy, and ways to look into one and to damage it."""

import io
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq

from mm_assets.store import releases
from mm_assets.store.references import references_of
from mm_assets.store.store import Store
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.project import CHESS_0, MAZE, Project

_DISPOSABLE = ("scratch/", "dagster/", "demo/", "last-", "draft.json")
_PICTURES = (b"data:image/", b"\xff\xd8\xff\xe0\x00\x10JFIF")


def small_project(folder, model):
    """Six samples with two pictures each, and a reject in each of two shards."""
    project = Project(folder, model)
    project.write(CHESS_0, [*map(make_row, range(4)), make_row(99, answer="")])
    project.write(MAZE, [make_row(4), make_row(98, pictures=[b"junk"]), make_row(5)])
    return project


def copy_of(project, folder):
    """A copy of the store and of the source, which shares the model."""
    copy = Project(folder, project.model)
    copy.rows = {shard: list(rows) for shard, rows in project.rows.items()}
    shutil.copytree(project.source, copy.source)
    # Without the notes of other tests' readers, for which `gc` would keep a release.
    shutil.copytree(project.store, copy.store, ignore=shutil.ignore_patterns("opened"))
    return copy


def lasting_files(store):
    """The bytes of every file that a store cannot do without, by name."""
    files = {p.relative_to(store).as_posix(): p for p in sorted(store.rglob("*")) if p.is_file()}
    return {name: p.read_bytes() for name, p in files.items() if not name.startswith(_DISPOSABLE)}


def holders(folder, needles, pictures=True):
    """The files that hold one, also within Parquet's compression, or that hold any picture."""
    found, needles = [], [*needles, *_PICTURES * pictures]
    for path in (path for path in Path(folder).rglob("*") if path.is_file()):
        data = path.read_bytes()
        if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
            rows, binary = pq.read_table(io.BytesIO(data)).to_pylist(), []
            data += json.dumps(rows, default=binary.append).encode() + b"".join(binary)
        if any(n in data for n in needles):
            found.append(path.relative_to(folder).as_posix())
    return found


def current_records(project):
    return releases.readable_current(Store(project.store))


def file_of(project, output, partition=0):
    """For an output of a model, the segment that has the partition's first entry."""
    release = current_records(project)[0]
    for features in release.description.feature_sets.values():
        if output in features.outputs:
            found = references_of(Store(project.store), release.partitions[partition], features)
            return found.segment_of(found.filled().argmax(), found.kind.names.index(output))
    return release.partitions[partition].files[output]


def flip(path, at=0.5):
    data = bytearray(path.read_bytes())
    data[int(at * len(data))] ^= 1
    path.write_bytes(data)
