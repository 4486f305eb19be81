import dagster as dg

from mm_assets.building import build
from mm_assets.definitions import defs
from mm_assets.defs.history.instance import open_instance
from mm_assets.defs.partitions import sync_keys
from mm_assets.graph import STEPS
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.sources.identity import sample_id
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.corpus import make_row, write_shard
from mm_assets_tests.kit.orchestration import (
    DEFAULT,
    QUIET,
    check_states,
    errors,
    event_count,
    latest,
    materialize,
    partition_states,
    range_tags,
    run,
    unsynced,
    version,
)
from mm_assets_tests.kit.pages import Browser
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE

SHARDS = (CHESS_0, CHESS_1, MAZE)


def shown(instance):
    """Each asset's last event, with what it shows, and each check's last result."""
    places = [(name, key) for name in STEPS for key in (SHARDS if name in STAGES else [None])]
    events = {at: (version(instance, *at), latest(instance, *at).metadata.keys()) for at in places}
    return events, check_states(instance)


def test_the_command_a_whole_run_and_the_release_alone_show_the_same(instance, project):
    result = build(project.resolved)
    with open_instance(Store(project.store)) as own:
        assert own.get_run_by_id(result["run_id"]).is_success
        assert unsynced(own) == {}
        by_command = shown(own)
    assert "preview" in by_command[0]["tokenized_rows", MAZE][1]
    assert [name for name, state in by_command[1].items() if state != "SUCCEEDED"] == [
        "reject_rate"
    ]
    with dg.DagsterInstance.ephemeral() as other:
        assert run(other, ["cache_release"], **project.settings(store="alone")).success
        assert shown(other) == by_command

    assert materialize(instance, project, store="whole").success

    assert shown(instance) == by_command
    assert event_count(instance) == 8 * len(SHARDS) + 6
    for asset in ("source_shards", "validated_rows", "tokenized_rows", "encoded_cache"):
        assert len({version(instance, asset, shard) for shard in SHARDS}) == len(SHARDS)
    assert unsynced(instance) == {}
    assert "teacher_model" in latest(instance, "teacher_topk", MAZE).metadata["switched_off"].value
    assert version(instance, "cache_release") == result["release"]

    validated = latest(instance, "validated_rows", CHESS_1).metadata
    assert (validated["accepted"].value, validated["rejected"].value) == (4, 1)
    assert validated["rows_per_second"].value > 0
    assert [r.data for r in validated["rejects_by_reason"].records] == [
        {"reason": "empty_text", "rows": 1}
    ]
    (reject,) = (record.data for record in validated["rejects"].records)
    assert (reject["row"], reject["sample_id"]) == (4, sample_id("Chess", CHESS_1, 4))
    assert "group_id" in [c.name for c in validated["dagster/column_schema"].schema.columns]
    assert latest(instance, "encoded_cache", MAZE).metadata["images_per_second"].value > 0
    release = latest(instance, "cache_release").metadata
    assert release["dagster/row_count"].value == 12
    assert release["report"].value.endswith(f"/{result['release']}")


def test_a_file_that_is_cut_has_an_event_for_each_partition(instance, project, tmp_path):
    rows = [said(f"What is {n} and {n}?", str(2 * n)) for n in range(40)]
    chats = Chats(tmp_path / "chats", project.model).write("sums.json", rows)
    sync_keys(instance, DEFAULT, Inputs(chats.resolved(partition_rows=8).settings))
    keys = instance.get_dynamic_partitions(DEFAULT.partitions)

    result = run(instance, tags=range_tags(keys), **chats.settings(partition_rows=8))

    assert result.success
    keys = instance.get_dynamic_partitions(DEFAULT.partitions)
    assert len(keys) > 1
    assert set(keys) == {"sums.json", *(f"sums.json#{n}" for n in range(1, len(keys)))}
    counts = [latest(instance, "validated_rows", key).metadata["accepted"].value for key in keys]
    assert sum(counts) == 40
    assert unsynced(instance) == {}


def test_a_bad_shard_is_failed_and_the_others_materialized(instance, project):
    (project.source / CHESS_1).write_bytes(b"PAR1 and no more")

    result = materialize(instance, project)

    assert not result.success
    assert all(CHESS_1 in message for message in errors(instance, result))
    for asset in ("source_shards", "encoded_cache"):
        assert latest(instance, asset, CHESS_1) is None
        assert partition_states(instance, asset) == {
            CHESS_0: "MATERIALIZED",
            CHESS_1: "FAILED",
            MAZE: "MATERIALIZED",
        }
    assert current_id(Store(project.store)) is None

    project.write(CHESS_1, project.rows[CHESS_1])
    (project.source / MAZE).write_bytes(b"PAR1 and no more")
    assert not run(instance, ["cache_release"], **project.settings()).success
    states = {CHESS_0: "MATERIALIZED", CHESS_1: "MATERIALIZED", MAZE: "FAILED"}
    assert partition_states(instance, "encoded_cache") == states


def test_one_asset_makes_its_inputs_and_leaves_what_follows_to_the_release(instance, project):
    def release():
        assert run(instance, ["cache_release"], store=str(project.store)).success
        assert unsynced(instance) == {}

    assert materialize(instance, project, ["encoded_cache"], [MAZE]).success
    assert {key for _, key in unsynced(instance)} == {CHESS_0, CHESS_1, None}
    assert len(list(project.store.glob("receipts/validated_rows/*"))) == 1
    release()

    project.write(MAZE, [make_row(seed, answer="Another.") for seed in range(8, 12)])
    assert materialize(instance, project, ["tokenized_rows"], [MAZE]).success
    assert unsynced(instance)["encoded_cache", MAZE] == "STALE"
    assert {key for _, key in unsynced(instance)} <= {MAZE, None}
    release()


def test_each_run_of_a_backfill_has_an_event_for_all_that_it_names(instance, built):
    for _ in range(2):
        assets = ["encoded_cache", "teacher_topk"]
        result = materialize(instance, built, assets, tags={"dagster/backfill": "some"})
        events = result.get_asset_materialization_events()
        named = {(asset, key) for asset in assets for key in SHARDS}
        assert {(event.asset_key.path[-1], event.partition) for event in events} >= named
    assert not (built.store / "receipts" / "teacher_topk").exists()

    result = materialize(instance, built, ["source_shards"], [MAZE], include=["Chess"])
    assert f"{MAZE}: no longer in the source, or left out" in errors(instance, result)[0]


def test_a_teacher_that_is_on_scores_each_shard_before_the_manifest(instance, project, teaching):
    project.model = teaching["model"]

    assert run(instance, ["cache_release"], **project.settings(**teaching)).success

    assert latest(instance, "teacher_topk", MAZE).metadata["computed"].value == 4
    assert unsynced(instance) == {}


def test_dagsters_own_ways_to_materialize_a_partition_and_the_release(instance, built):
    def succeeds(asset, **partition):
        return dg.materialize(
            list(defs.assets), QUIET, instance, defs.resources, selection=[asset], **partition
        ).success

    instance.add_dynamic_partitions(DEFAULT.partitions, [MAZE])
    built.write(MAZE, [make_row(30)])
    assert succeeds("tokenized_rows", partition_key=MAZE)
    assert latest(instance, "tokenized_rows", MAZE).metadata["accepted"].value == 1
    assert succeeds("cache_release")
    assert latest(instance, "cache_release").metadata["rows"].value == 9


REFUSED = [
    ({"precision": "float8"}, "Setting precision (from the launchpad): should be 'bfloat16'"),
    ({"max_source_shards": "few"}, "Setting max_source_shards"),
    ({"source": "nowhere"}, "nowhere does not exist"),
    ({"teacher_model": "./nowhere"}, "Setting teacher_model: "),
    ({"device": "cuda:99"}, "device is cuda:99"),
    ({"layout": "caption"}, "under the setting layout"),
    ({"rebuild_cron": "every night"}, "rebuild_cron is not a cron line"),
    ({"where": "row >"}, "Setting where"),
]
FOUND_LATER = [({"where": "lenght < 5"}, "lenght"), ({"max_sequence_length": 10}, "No row was")]


def test_a_bad_launchpad_value_gets_one_message_and_changes_nothing(instance, built):
    def saved():
        return {path.name: path.read_bytes() for path in built.store.glob("*.toml")}

    assert run(instance).success
    files, before = saved(), shown(instance)
    for settings, message in REFUSED:
        (said,) = errors(instance, run(instance, ["cache_release"], **settings))
        assert message in said
    assert (saved(), shown(instance)) == (files, before)

    for settings, message in (REFUSED[0], *FOUND_LATER):
        (said,) = errors(instance, materialize(instance, built, **settings))
        assert message in said
        assert set(partition_states(instance, "encoded_cache").values()) == {"MATERIALIZED"}
        assert latest(instance, "tokenized_rows", MAZE).metadata["accepted"].value == 4
        assert shown(instance) == before
    assert saved()["last-build.toml"] == files["last-build.toml"]


def test_a_launchpad_run_with_no_partition_or_one_rebuilds_the_whole_source(instance, built):
    instance.add_dynamic_partitions(DEFAULT.partitions, [MAZE])
    for tags, prompt in (({"dagster/partition": MAZE}, "Draw."), ({}, "Think.")):
        assert run(instance, None, tags, system_prompt=prompt).success

        assert unsynced(instance) == {}
        assert set(partition_states(instance, "tokenized_rows")) == set(SHARDS)
        again = built.build(system_prompt=prompt)
        assert (again["run_id"], again["release"]) == (None, version(instance, "cache_release"))


def test_a_rejects_detail_quotes_nothing_of_its_row(instance, project):
    rows = [{"messages": [{"role": "it's Jo's", "content": "?"}]}, said("Hi.", "So.")]
    chats = Chats(project.folder / "chats", project.model).write("rows.json", rows)
    materialize(instance, chats, ["validated_rows"])
    shown = latest(instance, "validated_rows", "rows.json").metadata
    assert shown["rejects"].records[0].data["detail"] == "a message has the role …"
    assert Browser(chats).places(shown["all_rejects"].value) == ["rows.json, row 0"]


def test_after_a_trial_the_asset_still_shows_the_current_release(instance, built):
    assert run(instance, ["cache_release"], max_source_shards=1).success
    assert unsynced(instance) == {}
    shown = latest(instance, "cache_release").metadata
    assert (shown["release"].value, shown["rows"].value) == (current_id(Store(built.store)), 12)
    assert shown["trial_beside_it"].value != shown["release"].value


def test_the_assets_of_choosing_and_of_the_card(instance, project):
    write_shard(project.folder / "bench.parquet", [make_row(8)])
    sets, licence = (
        [str(project.folder / "bench.parquet")],
        {"default": {"license": "cc-by-nc-4.0"}},
    )
    assert materialize(instance, project, eval_sets=sets, datasets=licence).success
    assert latest(instance, "eval_overlap", MAZE).metadata["overlaps"].value == 1
    assert latest(instance, "cache_release").metadata["left_out"].value == 1
    (warning,) = latest(instance, "dataset_card").metadata["warnings"].records
    assert "non-commercial" in warning.data["warning"]
