import base64
import io
import re

import pytest
from markdown_it import MarkdownIt
from PIL import Image

from mm_assets.defs.history import preview
from mm_assets.defs.partitions import NAME, range_tags, sync_keys
from mm_assets.pipeline.inputs import Inputs
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.checkpoints import write_idefics3
from mm_assets_tests.kit.corpus import make_row, reference
from mm_assets_tests.kit.orchestration import (
    errors,
    event_count,
    latest,
    materialize,
    partition_states,
    run,
    unsynced,
    version,
)
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE

SHARDS = (CHESS_0, CHESS_1, MAZE)


def test_one_run_gives_each_shard_one_event_with_its_own_version_and_numbers(instance, project):
    result = materialize(instance, project)

    assert result.success
    assert event_count(instance) == 5 * len(SHARDS) + 4
    for asset in ("source_shards", "validated_rows", "tokenized_rows", "encoded_cache"):
        assert len({version(instance, asset, shard) for shard in SHARDS}) == len(SHARDS)
    assert unsynced(instance) == {}
    assert latest(instance, "teacher_topk") is None
    assert version(instance, "cache_release") == project.build(store="other")["release"]

    validated = latest(instance, "validated_rows", CHESS_1).metadata
    assert (validated["accepted"].value, validated["rejected"].value) == (4, 1)
    assert validated["rows_per_second"].value > 0
    assert [r.data for r in validated["rejects_by_reason"].records] == [
        {"reason": "empty_text", "rows": 1}
    ]
    assert "group_id" in [c.name for c in validated["dagster/column_schema"].schema.columns]
    assert latest(instance, "encoded_cache", MAZE).metadata["images_per_second"].value > 0
    assert latest(instance, "cache_release").metadata["dagster/row_count"].value == 12


def test_a_file_that_is_cut_has_an_event_for_each_partition(instance, project, tmp_path):
    rows = [said(f"What is {n} and {n}?", str(2 * n)) for n in range(40)]
    chats = Chats(tmp_path / "chats", project.model).write("sums.json", rows)
    sync_keys(instance, Inputs(chats.resolved(partition_rows=8).settings))
    keys = instance.get_dynamic_partitions(NAME)

    result = run(instance, tags=range_tags(instance, keys), **chats.settings(partition_rows=8))

    assert result.success
    keys = instance.get_dynamic_partitions(NAME)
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


def test_one_asset_of_one_shard_makes_its_inputs_and_the_release_asks_for_the_rest(
    instance, project
):
    assert materialize(instance, project, ["encoded_cache"], [MAZE]).success
    assert {shard for _, shard in unsynced(instance)} == {CHESS_0, CHESS_1, None}
    assert len(list(project.store.glob("receipts/validated_rows/*"))) == 1

    result = run(instance, ["cache_release"], store=str(project.store))

    (message,) = errors(instance, result)
    assert f"{CHESS_0} (from source_shards on)" in message
    assert "Materialize those partitions" in message


def test_rebuilding_one_asset_leaves_what_follows_unsynced_until_it_is_rebuilt(instance, built):
    assert run(instance, ["cache_release"]).success
    assert unsynced(instance) == {}
    built.write(MAZE, [make_row(seed, answer="Another.") for seed in range(8, 12)])

    assert materialize(instance, built, ["tokenized_rows"], [MAZE]).success
    assert unsynced(instance) == {("encoded_cache", MAZE): "STALE"}

    assert run(instance, ["cache_release"]).success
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
    blocks = MarkdownIt().parse(text)
    assert f"{typed}\n" in [block.content for block in blocks if block.type == "fence"]
    assert not any("127.0.0.1" in block.content for block in blocks if block.type != "fence")
    pictures = re.findall(r"data:image/jpeg;base64,([^)]+)", text)
    assert [Image.open(io.BytesIO(base64.b64decode(p))).size for p in pictures] == [(128, 96)] * 4
    assert "18 more texts and pictures" in text
    assert "Final Answer" in text


def test_a_preview_that_fails_costs_only_itself(instance, project, monkeypatch):
    monkeypatch.setattr(preview, "_THUMBNAIL", None)

    assert materialize(instance, project, ["tokenized_rows"], [MAZE]).success
    assert "preview" not in latest(instance, "tokenized_rows", MAZE).metadata


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "float8"}, "Setting precision (from the flag): should be 'bfloat16' or"),
        ({"max_source_shards": "few"}, "Setting max_source_shards"),
        ({"source": "nowhere"}, "nowhere does not exist"),
    ],
)
def test_a_bad_launchpad_value_gets_one_message_and_is_not_inherited(
    instance, built, settings, message
):
    saved = (built.store / "last-build.toml").read_bytes()

    result = run(instance, ["tokenizer_contract", "encoder_contract"], **settings)

    assert not result.success
    (said,) = errors(instance, result)
    assert message in said
    assert (built.store / "last-build.toml").read_bytes() == saved


def test_a_launchpad_run_with_no_partition_lists_the_shards_and_says_what_next(instance, project):
    (message,) = errors(instance, run(instance, **project.settings()))

    assert 'press "Materialize all"' in message
    assert set(partition_states(instance, "encoded_cache")) == set(SHARDS)
