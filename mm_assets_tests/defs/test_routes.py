"""What the UI shows after each way to build that the manual offers."""

import dagster as dg
import pytest

from mm_assets.lineage.rollback import roll_back
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.lineage.takedown.purge import purge
from mm_assets.sources.identity import sample_id
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.orchestration import (
    event_count,
    latest,
    materialize,
    partition_states,
    unsynced,
    version,
)
from mm_assets_tests.kit.pages import Browser
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE
from mm_assets_tests.kit.routes import open_ui

ACCEPTED = {CHESS_0: 4, CHESS_1: 4, MAZE: 4}
pytestmark = pytest.mark.slow


@pytest.fixture
def ui(tmp_path):
    with open_ui(tmp_path / "dagster") as opened:
        yield opened


@pytest.fixture(params=["backfill", "materialize"])
def launch(ui, request):
    return getattr(ui, request.param)


def figure(ui, asset, name, shard=None):
    return latest(ui.instance, asset, shard).metadata[name].value


def accepted(ui):
    return {shard: figure(ui, "tokenized_rows", "accepted", shard) for shard in ACCEPTED}


def linked(ui, project):
    """Follows every link. Gives the number of samples that each shard's preview lists."""
    browser, release = Browser(project), version(ui.instance, "cache_release")
    links = [
        value.value
        for asset in ("cache_release", "dataset_card")
        for value in latest(ui.instance, asset).metadata.values()
        if isinstance(value, dg.UrlMetadataValue)
    ]
    assert len(links) == 3
    for link in links:
        assert release in browser.client.get(link).raise_for_status().text
    rejects = figure(ui, "validated_rows", "all_rejects", CHESS_1)
    assert browser.places(rejects) == [f"{CHESS_1}, row 4"]
    previews = {shard: figure(ui, "tokenized_rows", "preview", shard) for shard in ACCEPTED}
    return {shard: len(browser.places(link)) for shard, link in previews.items()}


def failed(ui):
    checks = ui.checks()
    assert len(checks) == 7
    return {
        name: one and one[0] for name, one in checks.items() if not one or one[0] != "SUCCEEDED"
    }


def test_a_new_store_is_built_once_the_settings_file_mends_what_failed(ui, launch, project):
    file = project.folder / "mm-assets.toml"
    places = "".join(f'{name} = "{value}"\n' for name, value in project.settings().items())
    file.write_text(places)
    ui.tick()
    # Each of the runs that a backfill starts with says so.
    (message,) = set(launch(source=str(project.folder / "nowhere")))
    assert message.endswith("does not exist. Check the setting source.")
    (message,) = launch(max_sequence_length=20)
    assert message.startswith("context_overflow rejects 12 of 13 rows. Raise max_sequence_length.")

    file.write_text(f"{places}max_sequence_length = 4000\n")
    assert launch() == []

    assert (accepted(ui), figure(ui, "cache_release", "rows")) == (ACCEPTED, 12)
    assert linked(ui, project) == ACCEPTED
    assert failed(ui) == {"reject_rate": "FAILED"}
    assert "Chess (11.1%)" in ui.checks()["reject_rate"][1]
    assert (unsynced(ui.instance), ui.tick()) == ({}, 0)


def test_a_bad_value_gets_one_message_and_leaves_a_built_store_as_it_showed(ui, launch, built):
    ui.tick()
    release, checks = current_id(Store(built.store)), ui.checks()
    assert failed(ui) == {"reject_rate": "FAILED"}

    for settings, words in (
        ({"max_sequence_length": 20}, "No row was accepted"),
        ({"where": "lenght < 5"}, "There is no column lenght. Did you mean sequence_length?"),
    ):
        (message,) = launch(**settings)

        assert words in message
        assert (accepted(ui), ui.checks(), unsynced(ui.instance)) == (ACCEPTED, checks, {})
        assert set(partition_states(ui.instance, "tokenized_rows").values()) == {"MATERIALIZED"}
        assert version(ui.instance, "cache_release") == current_id(Store(built.store)) == release
        assert (ui.tick(), linked(ui, built)) == (0, ACCEPTED)


def test_a_bad_shard_beside_a_bad_value_leaves_the_others_as_they_showed(ui, launch, built):
    ui.tick()
    checks = ui.checks()
    (built.source / MAZE).write_bytes(b"PAR1 and no more")

    (message,) = set(launch(max_sequence_length=20))

    assert MAZE in message
    for _ in range(2):
        assert (accepted(ui), ui.checks()) == (ACCEPTED, checks)
        states = {CHESS_0: "MATERIALIZED", CHESS_1: "MATERIALIZED", MAZE: "FAILED"}
        assert partition_states(ui.instance, "source_shards") == states
        assert ui.tick() == 0


def test_the_release_of_a_purge_has_checks_and_figures_of_its_own(ui, launch, built):
    store, sample = str(built.store), sample_id("Maze & Co", MAZE, 0)
    ui.tick()
    exclude(store, [], [sample], "Asked.")
    assert (ui.tick(), ui.tick()) == (1, 0)
    assert failed(ui) == {"reject_rate": "FAILED", "release_freshness": "FAILED"}
    assert (figure(ui, "exclusions", "samples"), figure(ui, "exclusions", "purged")) == (1, 0)
    assert unsynced(ui.instance)["split_manifest", None] == "STALE"

    successor = purge(store, apply=True).successor
    assert (ui.tick(), ui.tick()) == (1, 0)

    def shows_the_successor():
        assert version(ui.instance, "cache_release") == successor
        assert (figure(ui, "exclusions", "purged"), accepted(ui)) == (1, ACCEPTED | {MAZE: 3})
        assert (failed(ui), unsynced(ui.instance)) == ({"reject_rate": "FAILED"}, {})
        assert ui.checks()["row_accounting"][1].startswith("11 accepted and 1 rejected")
        assert successor in ui.checks()["release_freshness"][1]
        assert linked(ui, built) == ACCEPTED | {MAZE: 3}

    shows_the_successor()
    assert launch() == []
    shows_the_successor()


def test_links_show_the_release_after_a_trial_and_then_a_stopped_builds_own_work(ui, built):
    assert ui.materialize() == []
    built.build(max_source_shards=1)
    assert linked(ui, built) == ACCEPTED

    built.write(MAZE, built.rows[MAZE][:2])
    assert materialize(ui.instance, built, ["tokenized_rows"]).success
    assert linked(ui, built) == accepted(ui) == ACCEPTED | {MAZE: 2}


def test_a_failed_run_does_not_show_one_releases_checks_beside_another(ui, built):
    first = current_id(Store(built.store))
    ui.tick()
    assert ui.materialize(where="row < 2") == []
    assert ui.checks()["row_accounting"][1].startswith("6 accepted")
    roll_back(str(built.store), first)

    assert len(ui.materialize(precision="float8")) == 1

    assert ui.checks()["row_accounting"][1].startswith("12 accepted")


def test_freshness_follows_an_exclusion_that_a_failed_run_shows_and_its_undoing(ui, built):
    store, samples = str(built.store), [sample_id("Maze & Co", MAZE, 0)]
    ui.tick()
    exclude(store, [], samples, "Asked.")

    assert len(ui.materialize(precision="float8")) == 1

    assert "is stale" in ui.checks()["release_freshness"][1]
    exclude(store, [], samples, "", undo=True)
    assert (ui.tick(), ui.tick()) == (1, 0)
    assert "is up to date" in ui.checks()["release_freshness"][1]


def test_a_purge_that_publishes_nothing_is_counted_too(ui, built):
    store = str(built.store)
    exclude(store, [], [sample_id("Maze & Co", MAZE, 0)], "Asked.")
    (built.source / MAZE).unlink()
    release = built.build()["release"]
    ui.tick()

    assert purge(store, apply=True).successor == release
    assert (ui.tick(), figure(ui, "exclusions", "purged"), unsynced(ui.instance)) == (1, 1, {})
    assert ui.checks()["release_freshness"][1] == f"Release {release} is up to date."

    rest = [sample_id("Chess", shard, row) for shard in (CHESS_0, CHESS_1) for row in range(4)]
    exclude(store, [], rest, "Asked.")
    assert purge(store, apply=True).successor is None
    assert (ui.tick(), figure(ui, "exclusions", "purged")) == (0, 9)
    for asset in ("cache_release", "dataset_card"):
        shown = latest(ui.instance, asset).metadata
        assert (shown.keys(), shown["withdrawn"].value) == ({"withdrawn", "store", "note"}, release)
    assert ui.checks()["row_accounting"] == ("FAILED", "There is no release to check.")
    events = event_count(ui.instance)
    assert (ui.tick(), event_count(ui.instance)) == (0, events)

    built.write(MAZE, built.rows[MAZE])
    rebuilt = built.build()["release"]
    ui.tick()
    assert (figure(ui, "cache_release", "release"), figure(ui, "cache_release", "rows")) == (
        rebuilt,
        3,
    )
    assert ui.checks()["row_accounting"][1].startswith("3 accepted")
