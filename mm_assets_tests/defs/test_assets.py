import re
from html import escape

import pytest
from PIL import Image

from mm_assets.defs.partitions import sync_keys
from mm_assets.pipeline.inputs import Inputs
from mm_assets.report import preview
from mm_assets.sources.identity import sample_id
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.checkpoints import write_idefics3
from mm_assets_tests.kit.corpus import make_row, reference, write_shard
from mm_assets_tests.kit.orchestration import (
    DEFAULT,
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
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE

SHARDS = (CHESS_0, CHESS_1, MAZE)


def test_one_run_gives_each_shard_one_event_with_its_own_version_and_numbers(instance, project):
    result = materialize(instance, project)

    assert result.success
    assert event_count(instance) == 8 * len(SHARDS) + 6
    for asset in ("source_shards", "validated_rows", "tokenized_rows", "encoded_cache"):
        assert len({version(instance, asset, shard) for shard in SHARDS}) == len(SHARDS)
    assert unsynced(instance) == {}
    assert "teacher_model" in latest(instance, "teacher_topk", MAZE).metadata["switched_off"].value
    assert version(instance, "cache_release") == project.build(store="other")["release"]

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
    assert latest(instance, "cache_release").metadata["dagster/row_count"].value == 12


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


def test_one_asset_of_one_shard_makes_its_inputs_and_the_release_makes_the_rest(instance, project):
    assert materialize(instance, project, ["encoded_cache"], [MAZE]).success
    assert {key for asset, key in unsynced(instance) if asset == "encoded_cache"} == {
        CHESS_0,
        CHESS_1,
    }
    assert len(list(project.store.glob("receipts/validated_rows/*"))) == 1

    assert run(instance, ["cache_release", "dataset_card"], store=str(project.store)).success
    assert unsynced(instance) == {}


def test_rebuilding_one_asset_leaves_what_follows_unsynced_until_it_is_rebuilt(instance, built):
    assert run(instance, ["cache_release", "dataset_card"]).success
    assert unsynced(instance) == {}
    built.write(MAZE, [make_row(seed, answer="Another.") for seed in range(8, 12)])

    assert materialize(instance, built, ["tokenized_rows"], [MAZE]).success
    assert unsynced(instance) == {("encoded_cache", MAZE): "STALE"}

    assert run(instance, ["cache_release", "dataset_card"]).success
    assert unsynced(instance) == {}


def test_a_shard_that_has_left_the_source_says_so(instance, built):
    result = materialize(instance, built, ["source_shards"], [MAZE], include=["Chess"])

    assert f"{MAZE}: no longer in the source, or left out" in errors(instance, result)[0]


def test_the_teacher_that_is_off_lets_a_backfill_go_on(instance, built):
    result = materialize(instance, built, ["teacher_topk"], tags={"dagster/backfill": "some"})

    assert result.success
    assert set(partition_states(instance, "teacher_topk").values()) == {"MATERIALIZED"}
    assert "teacher_model" in latest(instance, "teacher_topk", MAZE).metadata["switched_off"].value
    assert not (built.store / "receipts" / "teacher_topk").exists()


def test_a_teacher_that_is_on_scores_each_shard_before_the_manifest(instance, project):
    project.model = write_idefics3(project.folder / "model")

    assert materialize(instance, project, teacher_model=project.model).success

    assert latest(instance, "teacher_topk", MAZE).metadata["computed"].value == 4
    assert unsynced(instance) == {}


def test_a_preview_has_small_pictures_and_keeps_row_text_as_text(instance, project):
    typed = "```\n# <b>Big</b> ![x](http://127.0.0.1/x.png)\n````\n[link](http://127.0.0.1)"
    question = f"{typed} {reference('problem_image_1')}"
    project.write(MAZE, [make_row(0, question=question, reasoning=12, size=(400, 300))])

    materialize(instance, project, ["tokenized_rows"], [MAZE])

    text = latest(instance, "tokenized_rows", MAZE).metadata["preview"].value
    assert not any(words in text for words in ("Big", "data:"))
    (folder,) = project.store.glob("scratch/reports/previews/*")
    names = re.findall(rf"!\[.*?\]\(http://127.0.0.1:\d+/previews/{folder.name}/(.*?)\)", text)
    assert [Image.open(folder / name).size for name in names] == [(128, 96)] * 4
    text = (folder / "index.html").read_text()
    assert escape(typed) in text
    assert "18 more texts and pictures" in text
    assert "Final Answer" in text


def test_a_preview_that_fails_costs_only_itself(instance, project, monkeypatch):
    monkeypatch.setattr(preview, "_THUMBNAIL", None)

    assert materialize(instance, project, ["tokenized_rows"], [MAZE]).success
    assert "preview" not in latest(instance, "tokenized_rows", MAZE).metadata


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "float8"}, "Setting precision (from the launchpad): should be 'bfloat16'"),
        ({"max_source_shards": "few"}, "Setting max_source_shards"),
        ({"source": "nowhere"}, "nowhere does not exist"),
        ({"teacher_model": "./nowhere"}, "Setting teacher_model: "),
        ({"device": "cuda:99"}, "device is cuda:99"),
        ({"columns": {"question": "nothing"}}, "under the setting columns"),
        ({"rebuild_cron": "every night"}, "rebuild_cron is not a cron line"),
        ({"where": "row >"}, "Setting where"),
    ],
)
def test_a_bad_launchpad_value_gets_one_message_and_changes_nothing(
    instance, built, settings, message
):
    def saved():
        return {path.name: path.read_bytes() for path in built.store.glob("*.toml")}

    before, release = saved(), current_id(Store(built.store))

    result = materialize(instance, built, **settings)

    assert not result.success
    (said,) = errors(instance, result)
    assert message in said
    assert saved() == before
    assert set(partition_states(instance, "encoded_cache").values()) == {"MATERIALIZED"}
    (event,) = (
        e
        for e in result.get_asset_materialization_events()
        if e.asset_key.path == ["cache_release"]
    )
    assert event.materialization.metadata["release"].value == release


@pytest.mark.parametrize("tags", [{}, {"dagster/partition": MAZE}], ids=["none", "one"])
def test_a_launchpad_run_with_no_partition_or_one_rebuilds_the_whole_source(instance, built, tags):
    instance.add_dynamic_partitions(DEFAULT.partitions, [MAZE])

    assert run(instance, None, tags, system_prompt="Draw.").success

    assert unsynced(instance) == {}
    assert set(partition_states(instance, "tokenized_rows")) == set(SHARDS)
    assert version(instance, "cache_release") == built.build(system_prompt="Draw.")["release"]


def test_a_rejects_detail_quotes_nothing_of_its_row_but_the_whole_list_does(instance, project):
    rows = [{"messages": [{"role": "it's Jo's", "content": "?"}]}, said("Hi.", "So.")]
    chats = Chats(project.folder / "chats", project.model).write("rows.json", rows)
    materialize(instance, chats, ["validated_rows"])
    shown = latest(instance, "validated_rows", "rows.json").metadata
    assert shown["rejects"].records[0].data["detail"] == "a message has the role …"
    page = chats.store / "scratch/reports" / shown["all_rejects"].value.split("/", 3)[3]
    assert "Jo" in page.read_text()


def test_after_a_trial_the_asset_still_shows_the_current_release(instance, built):
    assert run(instance).success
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
