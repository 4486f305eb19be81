import json
import os
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import dagster as dg
import pytest

from mm_assets.defs.history.sync import sync_history
from mm_assets.store.store import Store
from mm_assets_tests.kit.orchestration import DEFAULT, event_count, unsynced, version
from mm_assets_tests.kit.servers import HOST, free_port, require, serving, wait_for


@pytest.fixture
def postgres_url():
    require(find_spec("dagster_postgres"), "mm-assets[postgres]")
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = require(shutil.which("initdb") or (debian and debian[-1]), "PostgreSQL")
    programs, port = Path(initdb).resolve().parent, free_port()
    # Not under tmp_path, which only its owner may enter: PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:
            shutil.chown(folder, "postgres")
            options["user"] = "postgres"
        create = [initdb, "-D", "data", "-U", "dagster", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(create, check=True, **options)
        server = [programs / "postgres", "-D", "data", "-h", HOST, "-p", port, "-k", "", "-F"]
        ready = [programs / "pg_isready", "-q", "-h", HOST, "-p", str(port), "-U", "dagster"]
        with serving(server, port, **options):
            wait_for(lambda: subprocess.run(ready).returncode == 0)
            yield f"postgresql+psycopg2://dagster@{HOST}:{port}/postgres"


@pytest.mark.slow
def test_a_build_shows_in_a_shared_instance_on_postgresql(project, postgres_url, monkeypatch):
    config = {
        "storage": {"postgres": {"postgres_url": {"env": "DAGSTER_POSTGRES_URL"}}},
        "telemetry": {"enabled": False},
    }
    builder, colleague = project.folder / "builder", project.folder / "colleague"
    for home in (builder, colleague):
        home.mkdir()
        (home / "dagster.yaml").write_text(json.dumps(config))
    monkeypatch.setenv("DAGSTER_POSTGRES_URL", postgres_url)
    monkeypatch.setenv("DAGSTER_HOME", str(builder))
    project.build(answer_format=" Once: {answer}")

    built = project.build_by_command()

    with dg.DagsterInstance.from_config(str(colleague)) as instance:
        assert instance.get_run_by_id(built["run_id"]).is_success
        assert version(instance, "cache_release") == built["release"]
        assert unsynced(instance) == {}
        events = event_count(instance)
        assert sync_history(instance, DEFAULT, Store(project.store), None)
        assert event_count(instance) == events
    assert not (project.store / "dagster").exists()
    assert not list(project.folder.glob("**/*.db"))
