import shutil

import pytest

from mm_assets import open_cache
from mm_assets.errors import StoreError
from mm_assets.pipeline.build import Build
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.pages import Page, having, pictures, tokenize, words
from mm_assets_tests.kit.project import MAZE
from mm_assets_tests.kit.stores import lasting_files

BEHIND = "This page may not match the source"


def splits(page):
    return {shown: words(having(card, "tag")[0]) for shown, card in page.samples.items()}


def test_tokenized_work_is_shown_with_the_splits_that_a_release_then_gets(project):
    (project.own_model() / "model.safetensors.index.json").rename(project.folder / "index")
    tokenize(project)
    before = lasting_files(project.store)

    page = Page(project)

    assert lasting_files(project.store) == before
    assert words(page.root.find(".//h1")) == "Unreleased work splits are provisional"
    assert page.report.release is None
    assert all(len(pictures(card)) == 2 for card in page.samples.values())
    (project.folder / "index").rename(project.model / "model.safetensors.index.json")
    project.build()
    manifest = open_cache(project.store).manifest
    assert (
        splits(page).items() <= dict(zip(manifest.sample_id, manifest.split, strict=True)).items()
    )
    assert page.table("configs") == Page(project).table("configs")


def test_newer_tokenized_work_outranks_the_release_unless_one_is_named(project):
    release = project.build()["release"]
    placed = splits(Page(project))
    project.write(MAZE, [*project.rows[MAZE], *map(make_row, range(20, 24))])

    unbuilt = Page(project)
    assert unbuilt.report.release == release
    assert MAZE in unbuilt.findings[BEHIND].detail

    tokenize(project)
    newer = Page(project)
    assert (newer.report.release, newer.report.rows) == (None, 16)
    assert BEHIND not in newer.findings
    assert all(split == placed.get(shown, split) for shown, split in splits(newer).items())
    assert Page(project, release[:6]).report.rows == 12


def test_new_split_settings_alone_are_unreleased_work(built):
    tokenize(built, test_fraction=0.5)

    page = Page(built)

    assert page.report.release is None
    assert page.table("configs")[-1][4] == "3"


def test_a_trial_beside_a_full_release_is_shown_as_what_it_is(built):
    full = current_id(Store(built.store))
    trial = built.build(max_source_shards=1)["release"]

    page = Page(built, trial)

    assert Page(built).report.release == full
    assert words(page.root.find(".//h1")) == f"Release {trial} not current when this was written"
    assert "This is a trial build" in page.findings


def test_a_shard_that_failed_is_named_and_the_others_are_shown(project):
    (project.source / MAZE).write_bytes(b"PAR1 and no more")
    tokenize(project)

    page = Page(project)

    assert page.report.rows == 8
    assert f"{MAZE} is truncated" in page.findings[BEHIND].detail


def test_a_store_with_nothing_to_show_says_why(project):
    with Build(project.resolved(), "idle"):
        pass
    with pytest.raises(StoreError, match="no release and no tokenized shard"):
        Page(project)

    tokenize(project)
    shutil.rmtree(project.source)
    with pytest.raises(StoreError, match=r"has no release.*does not exist"):
        Page(project)


def test_an_edit_to_the_settings_file_does_not_change_what_the_last_build_made(
    project, monkeypatch
):
    monkeypatch.chdir(project.folder)
    file = project.folder / "mm-assets.toml"
    file.write_text('include = ["Chess"]')
    tokenize(project)
    file.write_text('include = ["Maze*"]')

    page = Page(project)

    assert page.report.rows == 8
    assert BEHIND not in page.findings
