import dagster as dg
import pytest

from mm_assets_tests.kit.restored import built, original  # noqa: F401


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as made:
        yield made
