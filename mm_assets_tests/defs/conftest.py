import dagster as dg
import pytest


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as made:
        yield made


@pytest.fixture
def built(project, monkeypatch):
    """A project with a release that Dagster has not heard of. Ticks and runs find its store."""
    project.build(settle_seconds=0)
    monkeypatch.setenv("MM_ASSETS_STORE", str(project.store))
    return project
