import json
import resource
import signal

import dagster as dg
import pytest
from typer.testing import CliRunner

from mm_assets import open_cache
from mm_assets.cli import app
from mm_assets.defs.automation.rebuild import decide
from mm_assets.defs.namespace import Namespace
from mm_assets.errors import StoreError
from mm_assets.lineage.rollback import roll_back
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets_tests.kit.pages import Page
from mm_assets_tests.kit.project import CHESS_0, run_command
from mm_assets_tests.kit.stores import current_records, file_of, flip


@pytest.fixture
def project(built):
    return built


@pytest.fixture
def two(project):
    first = current_records(project)[0].id
    project.write(CHESS_0, project.rows[CHESS_0][1:])
    return first, project.build()["release"]


def run(project, *arguments):
    return CliRunner().invoke(app, [*arguments, "--store", str(project.store)]).stdout


def tick(project):
    with dg.DagsterInstance.ephemeral() as instance:
        return decide(instance, Namespace(), project.resolved(settle_seconds=0).settings)


def test_a_rollback_is_recorded_and_holds_the_automation_until_a_build(project, two):
    run(project, "rollback", two[0][:6], "--reason", "Bad shard")
    assert open_cache(project.store).release == two[0]
    assert "waits until someone builds" in tick(project).skip_message
    assert project.build()["release"] == open_cache(project.store).release == two[1]
    assert "Nothing is stale" in tick(project).skip_message
    listing = " ".join(run(project, "releases").split())
    assert f"rolled {two[1]} back to {two[0]}: Bad shard" in listing


@pytest.mark.slow
def test_a_build_says_when_it_brings_back_a_release_that_was_rolled_back(project, two):
    def build():
        done = CliRunner().invoke(app, ["build", "--store", str(project.store)])
        assert done.exit_code == 0
        return done.stderr

    assert f"would publish {two[1]} again" in run(project, "rollback", two[0])

    assert f"Release {two[1]} was rolled back, and is now current again" in (said := build())
    assert f'"mm-assets rollback {two[0]}"' in said
    roll_back(str(project.store), two[0])
    project.write(CHESS_0, project.rows[CHESS_0][1:])
    assert "rolled back" not in build()


def test_the_sensor_rebuilds_on_an_exclusion_which_no_rollback_undoes_unasked(project, two):
    exclude(str(project.store), [], [open_cache(project.store)[0]["sample_id"]], "Wrong")
    assert dg.AssetKey("cache_release") in tick(project).asset_selection
    project.build()
    with pytest.raises(StoreError, match="has 1 sample that"):
        roll_back(str(project.store), two[1])
    assert roll_back(str(project.store), two[1], force=True).release == two[1]


def test_a_damaged_release_is_not_made_current(project, two):
    flip(project.store / file_of(project, "codes", 1).name)
    with pytest.raises(StoreError, match="is not whole"):
        roll_back(str(project.store), two[0])


def test_gc_frees_space_where_no_byte_can_be_written(project, two):
    def full():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    options = ["--keep=0", "--apply", "--json", "--store", project.store]
    done = json.loads(run_command("gc", *options, preexec_fn=full).stdout)
    assert (done["removed_releases"], done["applied"]) == ([two[0]], True)


def test_the_report_shows_the_release_that_was_rolled_back_to(built):
    first = open_cache(built.store).release
    built.build(system_prompt="Draw.")
    roll_back(str(built.store), first)
    assert Page(built).report.release == first
