"""Damage: every file is covered, named, and made again."""

import errno
import json
import os
import posixpath
import shutil
import subprocess
import sys
from itertools import groupby

import pytest

from mm_assets.errors import StoreError
from mm_assets.io import digests
from mm_assets.lineage.audit import audit
from mm_assets.pipeline.progress import Progress
from mm_assets.store.features import segment_indexes
from mm_assets.store.records import seal
from mm_assets.store.releases import provenance_name
from mm_assets.store.store import Store, receipt_name
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.forging import compact
from mm_assets_tests.kit.project import MAZE, Project
from mm_assets_tests.kit.stores import copy_of, current_records, file_of, flip, lasting_files


def named(project, **options):
    return {fault.name for fault in audit(str(project.store), drift=False, **options).faults}


def flipped(store, name, files):
    flip(store / name)
    return {name}


def deleted(store, name, files):
    (store / name).unlink()
    return {name}


def swapped(store, name, files):
    """With the next file of its folder, or with `store.json` if it is alone there."""
    folder = [n for n in files if posixpath.dirname(n) == posixpath.dirname(name)]
    other = folder[folder.index(name) - 1] if len(folder) > 1 else "store.json"
    (store / name).write_bytes(files[other])
    (store / other).write_bytes(files[name])
    return {name, other}


def entries_in(project):
    """For each segment, the figure in a build's result that it bears on, and its entries."""
    store = Store(project.store)
    figures = {"encoded_cache": "images_encoded", "teacher_topk": "teacher_samples_scored"}
    return {
        index.segments[0].name: (figure, len(index))
        for stage, figure in figures.items()
        for index in segment_indexes(store, stage)
    }


def damage_each(project, damage, chosen=lambda name: True, **settings):
    """The files of one kind are damaged, named and repaired together. Swaps go one at a time."""
    files, segments = lasting_files(project.store), entries_in(project)
    pristine = shutil.copytree(project.store, project.folder / "pristine")
    names = list(filter(chosen, files))
    for name in names if damage is swapped else ():
        hit = damage(project.store, name, files)
        assert named(project) == hit
        for one in hit:
            (project.store / one).write_bytes(files[one])
    for _, alike in groupby(sorted(names, key=kind_of), kind_of):
        hit = set().union(*(damage(project.store, name, files) for name in alike))
        assert damage is swapped or named(project) == hit
        result = project.build(**settings)
        for figure in ("images_encoded", "teacher_samples_scored"):
            lost = [
                count for its, count in map(segments.get, hit & segments.keys()) if its == figure
            ]
            assert result[figure] <= (len(lost) if damage is flipped else sum(lost)), hit
        assert named(project) == set(), hit
        if lasting_files(project.store).keys() != files.keys():
            # A repair moved entries, or came out with other bytes and made a release of its own.
            shutil.rmtree(project.store)
            shutil.copytree(pristine, project.store)
        files = lasting_files(project.store)
    return names


def kind_of(name):
    return posixpath.dirname(name) or name, posixpath.basename(name).partition(".")[2]


@pytest.mark.parametrize(
    "damage", [flipped, *(pytest.param(one, marks=pytest.mark.slow) for one in (deleted, swapped))]
)
def test_damage_to_any_file_is_named_and_a_build_repairs_just_that(built, damage):
    names = damage_each(built, damage)
    assert len(names) == audit(str(built.store), drift=False).files_checked


@pytest.mark.parametrize(
    "damage", [flipped, *(pytest.param(d, marks=pytest.mark.slow) for d in (deleted, swapped))]
)
def test_so_is_damage_to_features_extras_and_a_teachers_files(taught, teaching, damage):
    taught.source.joinpath(MAZE).unlink()
    shutil.rmtree(taught.store)
    taught.build(**teaching)
    names = damage_each(taught, damage, lambda n: "teacher" in n or "encoded" in n, **teaching)
    assert len(names) >= 8


def test_every_fault_is_reported_at_once(built):
    release, provenance = current_records(built)
    hit = {
        "store.json",
        "current",
        f"releases/{release.id}.json",
        f"receipts/validated_rows/{provenance.partition_receipts[MAZE]['validated_rows']}.json",
        provenance.ledger[0].name,
        release.manifest.name,
        file_of(built, "codes").name,
    }
    for name in hit:
        (built.store / name).write_bytes(b"\xff{")
    assert named(built) == hit


def test_damage_hides_no_fault_of_a_file_that_is_whole(built):
    release, provenance = current_records(built)
    record = provenance_name(release.id)
    other = provenance.model_copy(update={"settings": provenance.settings | {"max_long_edge": 64}})
    (built.store / record).write_bytes(seal(other))
    hit = {file_of(built, "codes").name, release.manifest.name, "store.json"}
    for name in hit:
        flip(built.store / name)
    keys = [one["tokenized_rows"] for one in provenance.partition_receipts.values()]
    assert named(built) == hit | {receipt_name("tokenized_rows", key) for key in keys}


def test_a_store_whose_every_file_is_empty_fails_without_a_crash(built):
    for name in lasting_files(built.store):
        (built.store / name).write_bytes(b"")
    report = audit(str(built.store), deep=True)
    assert (len(report.faults), report.source, report.samples_remade) == (4, "unknown", 0)


def test_a_file_that_cannot_be_read_is_a_fault(built, monkeypatch):
    name, digest_file = file_of(built, "tokens").name, digests.digest_file

    def failing(path):
        if path == built.store / name:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return digest_file(path)

    monkeypatch.setattr(digests, "digest_file", failing)
    (fault,) = audit(str(built.store), drift=False).faults
    assert (fault.name, fault.fault) == (name, "cannot be read (Input/output error)")


def test_rot_that_a_build_cannot_see_is_repaired_once_an_audit_has_seen_it(built):
    file = file_of(built, "codes")
    flip(built.store / file.name, 0.9)
    # As if the file's inode, size and times had stayed as they were.
    Store(built.store).files.memo.vouch(built.store / file.name, file.sha256)
    assert built.build()["shards_built"] == 0
    assert named(built) == {file.name}
    assert built.build()["images_encoded"] == 1
    assert named(built) == set()


def test_a_trial_release_is_audited_and_repaired_like_a_full_one(built):
    shutil.rmtree(built.store)
    built.build(max_source_shards=1)
    assert audit(str(built.store)).source == "unchanged"
    (built.store / "current").write_text("rubbish")
    assert named(built) == {"current"}
    built.build(max_source_shards=1)
    assert named(built) == set()


def test_an_older_release_is_audited_by_the_start_of_its_id(built):
    old, lost = current_records(built)[0].id, file_of(built, "codes", 1).name
    built.write(MAZE, [make_row(seed) for seed in (20, 21, 22)])
    built.build()
    assert named(built, release=old[:6]) == set()
    (built.store / lost).unlink()
    assert (named(built), named(built, release=old[:6])) == (set(), {lost})
    with pytest.raises(StoreError, match="No releases"):
        named(built, release="zz")


def test_a_copy_that_cannot_be_written_to_passes_and_is_left_alone(built):
    shutil.rmtree(built.store / "scratch")
    # Unlike permissions, a file in the folder's place also stops the superuser.
    (built.store / "scratch").touch()

    def state():
        return {path: path.stat().st_mtime_ns for path in built.folder.rglob("*")}

    before = state()
    report = audit(str(built.store))
    assert (report.passed, report.source, report.model) == (True, "unchanged", "unchanged")
    assert state() == before


WITH_NOTHING_TO_DO = """
import json, sys
from mm_assets.building import build
from mm_assets.lineage.audit import audit
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.planning.plan import make_plan
from mm_assets.store.last_build import build_settings

for settings in json.loads(sys.argv[1]):
    report = audit(settings["store"])
    assert (report.passed, report.model) == (True, "unchanged")
    assert make_plan(Inputs(build_settings(settings).settings)).partitions
    assert build(lambda: build_settings(settings), history=False)["shards_built"] == 0
print({"torch", "transformers", "dagster"} & {*sys.modules})
"""


def test_once_a_checkpoint_is_known_no_model_library_is_imported(built_once, taught, teaching):
    uniar = copy_of(built_once, taught.folder / "uniar")
    shutil.rmtree(uniar.store / "scratch")  # Its contract needs no library, known or not.
    settings = json.dumps([uniar.settings(), taught.settings(**teaching)])
    command = [sys.executable, "-c", WITH_NOTHING_TO_DO, settings]
    assert subprocess.check_output(command, text=True).strip() == "set()"


def test_entries_that_move_during_an_audit_are_no_fault(built):
    before = file_of(built, "codes")

    class Compacting(Progress):
        def start(self, *arguments):
            super().start(*arguments)
            if file_of(built, "codes") == before:
                compact(built.store)

    assert named(built, progress=Compacting()) == set()
    assert not (built.store / before.name).exists()


def test_a_missing_store_is_an_error_and_is_not_created(tmp_path):
    project = Project(tmp_path, None)
    with pytest.raises(StoreError, match="no store"):
        named(project)
    assert not project.store.exists()
