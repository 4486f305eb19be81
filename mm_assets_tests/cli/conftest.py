import shutil

import pytest

from mm_assets.defs.history.instance import dagster_home
from mm_assets.store.store import Store


@pytest.fixture(scope="session")
def empty_history(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("history"))
    store.mark()
    return dagster_home(store)


@pytest.fixture
def with_history(empty_history):
    """Gives a project's store Dagster's empty databases, which take a second to create."""

    def give(project):
        shutil.copytree(empty_history, project.store / "dagster")
        return project

    return give
