"""A built project that each test gets afresh, and always in one folder.

A release and the last build's settings name their source, so a copy elsewhere would be stale.
"""

import shutil

import pytest

from mm_assets_tests.kit.project import Project


@pytest.fixture(scope="session")
def original(tmp_path_factory, standin):
    folder = tmp_path_factory.mktemp("restored")
    project = Project(folder / "project", standin).with_shards()
    project.build(settle_seconds=0)
    shutil.copytree(project.folder, folder / "kept")
    return project


@pytest.fixture
def built(original, monkeypatch):
    """`project` with a release that Dagster has not heard of. Ticks and runs find its store."""
    shutil.rmtree(original.folder)
    shutil.copytree(original.folder.with_name("kept"), original.folder)
    project = Project(original.folder, original.model)
    project.rows = dict(original.rows)
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("MM_ASSETS_STORE", str(project.store))
    return project
