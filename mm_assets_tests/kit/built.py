"""Fixtures of stores that are built once, and copied for each test."""

import pytest

from mm_assets_tests.kit.checkpoints import write_qwen3_vl
from mm_assets_tests.kit.stores import copy_of, small_project


@pytest.fixture(scope="session")
def built_once(tmp_path_factory, standin):
    project = small_project(tmp_path_factory.mktemp("built"), standin)
    project.build()
    return project


@pytest.fixture
def built(built_once, tmp_path, monkeypatch):
    """A store with one release, for the test to change. Its last build read the shared source."""
    monkeypatch.chdir(tmp_path)
    return copy_of(built_once, tmp_path)


@pytest.fixture(scope="session")
def teaching(tmp_path_factory):
    """The settings of a store with features, extras and a teacher."""
    return {
        "model": write_qwen3_vl(tmp_path_factory.mktemp("student")),
        "teacher_model": write_qwen3_vl(tmp_path_factory.mktemp("teacher"), seed=1),
        "teacher_top_k": 4,
    }


@pytest.fixture(scope="session")
def taught_once(tmp_path_factory, teaching):
    project = small_project(tmp_path_factory.mktemp("taught"), teaching["model"])
    project.build(**teaching)
    return project


@pytest.fixture
def taught(taught_once, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy_of(taught_once, tmp_path)
