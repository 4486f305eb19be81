import json
import shutil

import pytest
from typer.testing import CliRunner

from mm_assets.cli import app
from mm_assets.pipeline.steps import split_manifest
from mm_assets_tests.kit.chats import MODELS, Chats, said
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.edits import nudge_weight
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE


def plan(project, *more, status=0, **settings):
    result = CliRunner().invoke(app, ["plan", *more, *project.options(**settings)])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if more else result.stdout


def reasons(project, shard, **settings):
    shards = plan(project, "--json", **settings)["shards"]
    return "\n".join(next(entry for entry in shards if entry["shard"] == shard)["reasons"])


def test_plan_sorts_shards_into_new_stale_orphaned_failing_and_fresh(built):
    release = built.build()["release"]
    assert f"Nothing to do: release {release}" in plan(built)
    (built.source / CHESS_1).unlink()
    built.write(MAZE, [make_row(70)])
    built.write("[red]New/a.parquet", [make_row(71)])
    (built.source / "Chess/bad.parquet").write_text("not Parquet")
    found = plan(built, "--json", status=1)
    assert {
        status: found[status] for status in ("new", "stale", "orphaned", "failing", "fresh")
    } == {
        "new": ["[red]New/a.parquet"],
        "stale": [MAZE],
        "orphaned": [CHESS_1],
        "failing": ["Chess/bad.parquet"],
        "fresh": [CHESS_0],
    }
    assert found["images_to_encode"] is None
    assert "[red]New/a.parquet" in plan(built, status=1)


def test_plan_names_the_setting_file_or_contract_with_old_and_new(project):
    project.own_model()
    project.build()
    assert reasons(project, MAZE, max_long_edge=256) == "setting max_long_edge: 960 -> 256"
    assert r"answer_format: '\nFinal Answer: {answer}' -> '{answer}'" in reasons(
        project, MAZE, answer_format="{answer}"
    )
    assert "test_fraction: 0.01 -> 0.3" in plan(project, test_fraction=0.3)
    project.write(MAZE, [make_row(70)])
    nudge_weight(project.model)
    assert "the shard's SHA-256: " in reasons(project, MAZE)
    assert reasons(project, CHESS_0).startswith("encoder contract, ")


def test_plan_says_once_that_the_model_is_another(tmp_path):
    chats = Chats(tmp_path).write("a.jsonl", [said("<image>What?", "This.", image="2.png")])
    shutil.copytree(first := chats.model, own := tmp_path / "model")
    chats.build(model=own)
    other = MODELS / "idefics3"

    (line,) = (line for line in plan(chats, model=other).splitlines() if "why:" in line)
    assert line == f"  why: setting model: '{own}' -> '{other}'"
    assert reasons(chats, "a.jsonl", model=first, system_prompt="Look.").splitlines() == [
        f"setting model: '{own}' -> '{first}'",
        "setting system_prompt: None -> 'Look.'",
    ]
    shutil.rmtree(own)
    shutil.copytree(other, own)
    lines = reasons(chats, "a.jsonl", model=own).splitlines()
    assert len([line for line in lines if "contract" in line]) == 2


def test_plan_counts_the_images_that_the_build_then_encodes(built):
    assert plan(built, "--json", precision="float32")["images_to_encode"] == 24
    built.write(MAZE, [*built.rows[CHESS_0], make_row(70)])
    built.run_steps("tokenized_rows", [MAZE])
    assert plan(built, "--json")["images_to_encode"] == built.build()["images_encoded"] == 2


def test_plan_estimates_the_size_before_anything_is_built(project):
    for shard, start in ((CHESS_0, 0), (CHESS_1, 20), (MAZE, 40)):
        project.write(shard, [make_row(start + seed, size=(320, 320)) for seed in range(8)])
    estimate = plan(project, "--json")["estimated_bytes"]
    project.build()
    size = sum(path.stat().st_size for path in project.store.glob("data/*/*"))
    assert estimate == pytest.approx(size, rel=0.2)


def test_a_release_made_by_older_code_is_out_of_date_for_that_reason(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(split_manifest, "VERSION", 0)
        project.build()
    assert "the code of split_manifest: 0 ->" in plan(project)


def test_plan_says_which_field_serves_as_what(tmp_path):
    row = {"question": "q", "A": "x", "B": "y", "answer": 0, "image_path": "0.png", "id": 1}
    chats = Chats(tmp_path).write("a.jsonl", [row | {"bbox": [1, 2], "hint": "h", "why": "w"}])
    settings = {"ignore_fields": "hint", "reply_template": "{{ why }}"}
    assert plan(chats, "--json", **settings)["files"][0]["fields"] == {
        "question": "prompt",
        "A": "options",
        "B": "options",
        "answer": "replaced by a template",
        "image_path": "images",
        "id": "metadata",
        "bbox": "not read, and named like boxes or points",
        "hint": "ignored",
        "why": "reply_template",
    }
    assert "Fields of a.jsonl\n  prompt: question\n  options: A, B\n  completion: answer" in plan(
        chats
    )
