import gc
import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from mm_assets.demo.standin import write_standin
from mm_assets_tests.kit.built import built, built_once, taught, taught_once, teaching  # noqa: F401
from mm_assets_tests.kit.known import share_known_checkpoints, unknown_checkpoints  # noqa: F401
from mm_assets_tests.kit.project import Project
from mm_assets_tests.kit.s3 import s3_server, s3_url  # noqa: F401
from mm_assets_tests.kit.tiny import write_tiny

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("DAGSTER_HOME", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
share_known_checkpoints()


LONGEST_FILES = (
    "test_examples.py",
    "test_public_data.py",
    "test_conformance.py",
    "test_ui.py",
    "test_docs.py",
    "test_routes.py",
)


def pytest_collection_modifyitems(items):
    """Those go first, or one worker would end on them long after the other."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def pytest_collection_finish():
    """Every trainer collects garbage, and would search all the imported libraries each time."""
    gc.freeze()


@pytest.fixture(scope="session")
def conformance():
    folder = os.environ.get("MM_ASSETS_TEST_DATA")
    if not folder:
        pytest.skip("MM_ASSETS_TEST_DATA does not name the conformance set")
    return Path(folder)


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """A checkpoint that all tests share. Copy it before changing it."""
    return write_standin(tmp_path_factory.mktemp("standin") / "model")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a checkpoint of a model type, which all tests share. Copy it before changing it."""

    @cache
    def write(model_type, **options):
        return write_tiny(model_type, tmp_path_factory.mktemp(model_type), **options)

    return write


@pytest.fixture
def project(tmp_path, standin, monkeypatch):
    """Three small shards and no store yet, in the working folder."""
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, standin).with_shards()
