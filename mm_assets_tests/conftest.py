import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("DAGSTER_HOME", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def conformance():
    folder = os.environ.get("MM_ASSETS_TEST_DATA")
    if not folder:
        pytest.skip("MM_ASSETS_TEST_DATA does not name the conformance set")
    return Path(folder)
