import shutil

import dagster as dg
import pytest

from mm_assets.building import build
from mm_assets.defs.history.instance import open_instance
from mm_assets.defs.history.sync import sync_history, sync_shards
from mm_assets.errors import ShardError, StoreError
from mm_assets.pipeline.progress import Progress
from mm_assets.store.last_build import resume_settings
from mm_assets.store.ledger import Ledger
from mm_assets.store.store import Store
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.orchestration import (
    DEFAULT,
    check_states,
    event_count,
    materialize,
    partition_states,
    run,
    unsynced,
    version,
)
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE
from mm_assets_tests.kit.stores import lasting_files


class Notes(list):
    note = list.append

    def show(self, position):
        pass


def build_as_the_command_does(project, notes=None, **settings):
    progress = Progress(Notes() if notes is None else notes)
    return build(lambda: project.resolved(**settings), progress=progress)["run_id"]


def sync(instance, cursor=None, **options):
    settings = resume_settings({}).settings
    sync_shards(instance, DEFAULT, settings)
    return sync_history(instance, DEFAULT, Store(settings.store), cursor, **options)


def reworded(project):
    project.write(MAZE, [make_row(seed, answer="Another.") for seed in range(8, 12)])


@pytest.mark.slow
def test_the_command_keeps_the_graph_synced_through_edits_failures_and_undoing(built):
    original = (built.source / MAZE).read_bytes()
    with open_instance(Store(built.store)) as instance:
        assert not build_as_the_command_does(built)
        assert unsynced(instance) == {}
        events = event_count(instance)
        assert not build_as_the_command_does(built)
        assert event_count(instance) == events

        (built.source / MAZE).write_bytes(original[:100])
        with pytest.raises(ShardError, match="truncated"):
            build_as_the_command_does(built)
        assert partition_states(instance, "encoded_cache")[MAZE] == "FAILED"
        (built.source / MAZE).write_bytes(original)
        assert not build_as_the_command_does(built)
        assert partition_states(instance, "encoded_cache")[MAZE] == "MATERIALIZED"

        reworded(built)
        notes = Notes()
        assert build_as_the_command_does(built, notes)
        assert unsynced(instance) == {}
        assert notes == [
            "Check reject_rate: Over 5.0% of the rows are rejected in Chess (11.1%): 1 empty_text."
        ]

        (built.source / MAZE).write_bytes(original)
        (built.source / CHESS_1).unlink()
        assert build_as_the_command_does(built)
        assert unsynced(instance) == {}
        assert instance.get_dynamic_partitions(DEFAULT.partitions) == [CHESS_0, MAZE]
        on_the_jobs_page = dg.RunsFilter(tags={".dagster/repository": "__repository__@mm_assets"})
        assert instance.get_runs_count(on_the_jobs_page) == 3


def test_lost_history_comes_back_from_the_store_alone(instance, built):
    shutil.rmtree(built.source)

    assert sync(instance, deadline=0) is None
    cursor = sync(instance)

    assert instance.get_dynamic_partitions(DEFAULT.partitions) == [CHESS_0, CHESS_1, MAZE]
    assert unsynced(instance) == {}
    events = event_count(instance)
    assert sync(instance) == cursor
    assert event_count(instance) == events


def test_the_sensor_mends_what_only_looks_unsynced_but_leaves_a_failed_shard(instance, built):
    assert run(instance, ["cache_release"]).success
    cursor, checks = sync(instance), check_states(instance)
    assert run(instance, ["tokenizer_contract"]).success
    assert unsynced(instance)
    cursor = sync(instance, cursor)
    assert (unsynced(instance), check_states(instance)) == ({}, checks)

    (built.source / MAZE).write_bytes(b"PAR1 and no more")
    assert not run(instance, ["cache_release"]).success
    assert run(instance, ["tokenizer_contract"]).success
    sync(instance, cursor)
    assert partition_states(instance, "tokenized_rows")[MAZE] == "FAILED"


def test_a_release_made_elsewhere_replaces_older_events_but_not_newer_work(instance, built):
    cursor = sync(instance)
    release = built.build(answer_format=" So: {answer}")["release"]
    cursor = sync(instance, cursor)
    assert version(instance, "cache_release") == release
    assert unsynced(instance) == {}

    released = version(instance, "tokenized_rows", MAZE)
    reworded(built)
    materialize(instance, built, ["tokenized_rows"], [MAZE])
    sync(instance, cursor)
    assert version(instance, "tokenized_rows", MAZE) != released


def test_syncing_keys_reads_no_shard_and_opens_no_model(instance, built):
    built.write("New/train-0.parquet", [make_row(20)])
    (built.source / MAZE).unlink()
    remembered = set((built.store / "scratch" / "memo").iterdir())
    settings = resume_settings({"model": "./nowhere"}).settings

    assert sync_shards(instance, DEFAULT, settings) is None

    assert instance.get_dynamic_partitions(DEFAULT.partitions) == [
        CHESS_0,
        CHESS_1,
        "New/train-0.parquet",
    ]
    assert set((built.store / "scratch" / "memo").iterdir()) == remembered


def test_an_orphaned_key_goes_once_no_build_or_trial_could_want_it(instance, built):
    sync(instance)
    (built.source / MAZE).unlink()

    with Store(built.store).files.lock("a build", 0, print):
        sync(instance)
    sync_shards(instance, DEFAULT, resume_settings({"max_source_shards": 1}).settings)
    assert MAZE in instance.get_dynamic_partitions(DEFAULT.partitions)

    sync(instance)
    assert MAZE not in instance.get_dynamic_partitions(DEFAULT.partitions)


def test_a_damaged_history_says_how_to_be_rid_of_it(built):
    (built.store / "dagster" / "history").mkdir(parents=True)
    (built.store / "dagster" / "history" / "runs.db").write_text("not a database, by any means")

    with pytest.raises(StoreError, match="Delete that folder"):
        build_as_the_command_does(built)


def test_a_check_that_finds_the_release_wrong_stops_it_before_current_moves(built, monkeypatch):
    monkeypatch.setattr(Ledger, "append", lambda ledger, placements: None)
    before = lasting_files(built.store)

    with pytest.raises(StoreError, match=r"check split_integrity: .* units that the ledger lacks"):
        built.build(test_fraction=0)

    after = lasting_files(built.store)
    assert after["current"] == before["current"]
    assert not [name for name in after.keys() - before.keys() if name.startswith("releases/")]
    assert resume_settings({}).settings.test_fraction > 0
