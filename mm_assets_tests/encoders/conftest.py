import shutil

import pytest

from mm_assets_tests.kit.checkpoints import write_idefics3, write_qwen3_vl


@pytest.fixture(scope="session")
def uniar(standin):
    return standin


@pytest.fixture(scope="session")
def qwen3_vl(tmp_path_factory):
    return write_qwen3_vl(tmp_path_factory.mktemp("qwen3_vl"))


@pytest.fixture(scope="session")
def idefics3(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture
def copy_of(tmp_path):
    """A checkpoint that the test may edit."""
    return lambda folder: shutil.copytree(folder, tmp_path / f"copy of {folder.name}")
