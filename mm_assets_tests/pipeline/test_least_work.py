import os
import random
import shutil

import pytest

from mm_assets import open_cache
from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.encoders.uniar.encoder import UniAREncoder
from mm_assets.errors import ShardError
from mm_assets.io.local import LocalFolder
from mm_assets_tests.kit.checkpoints import edit_json
from mm_assets_tests.kit.corpus import edited, make_row, png, write_shard
from mm_assets_tests.kit.edits import assert_same_samples, nudge_weight
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE, Project
from mm_assets_tests.kit.stores import copy_of


def release(project):
    return open_cache(project.store).release


def codes_files(project):
    return sorted((project.store / "data/encoded_cache").iterdir())


@pytest.fixture(scope="module")
def original(tmp_path_factory, standin):
    project = Project(tmp_path_factory.mktemp("least"), standin).with_shards()
    assert project.build()["images_encoded"] == 24
    return project


@pytest.fixture
def built(original, tmp_path):
    return copy_of(original, tmp_path)


def test_touching_or_moving_things_keeps_the_release_and_redoes_no_shard(built):
    first, _ = release(built), built.own_model()
    for path in [*built.source.rglob("*.parquet"), *built.model.iterdir()]:
        os.utime(path)
    for place in (None, "source", "model", "store"):
        if place:
            setattr(built, place, getattr(built, place).rename(built.folder / f"moved-{place}"))
        result = built.build()
        assert (result["release"], result["shards_built"], result["images_reused"]) == (
            first,
            0,
            24,
        )
    shutil.rmtree(built.store / "scratch")
    assert built.build()["shards_built"] == 0
    assert open_cache(built.store).images(open_cache(built.store)[0])


def test_a_build_with_nothing_to_do_reads_no_shard(built, monkeypatch):
    built.build()
    opened, read = [], LocalFolder.read
    monkeypatch.setattr(LocalFolder, "read", lambda *call: opened.append(call[1]) or read(*call))
    assert built.build()["shards_reused"] == 3
    assert opened == []
    os.utime(built.source / MAZE)
    built.build()
    assert set(opened) == {MAZE}


def test_a_text_is_tokenised_once_however_many_caps_are_tried(project, monkeypatch):
    texts, encode = [], Vocabulary.encode

    def noting(self, run):
        texts.append(run.text)
        return encode(self, run)

    monkeypatch.setattr(Vocabulary, "encode", noting)
    project.write(MAZE, [make_row(8, answer="maze," * 1000)])
    assert project.build(profile="legacy_cap_qwen", max_sequence_length=900)["rejected"] == 2
    assert sum("maze,maze" in text for text in texts) == 1


def drop_a_merge(project):
    edit_json(project.own_model() / "tokenizer.json", lambda t: t["model"].update(merges=[]))


def edit_a_text(project):
    rows = project.rows[CHESS_0]
    project.write(CHESS_0, [edited(rows[0], answer="Another."), *rows[1:]])


@pytest.mark.parametrize(
    ("edit", "settings"),
    [
        (drop_a_merge, {}),
        (edit_a_text, {}),
        (None, {"answer_format": " So: {answer}"}),
        (None, {"test_fraction": 0.4}),
    ],
)
def test_text_and_split_changes_encode_and_rewrite_no_codes(built, encoded, edit, settings):
    first, files = release(built), codes_files(built)
    if edit:
        edit(built)
    assert encoded(built, **settings) == 0
    assert release(built) != first
    assert codes_files(built) == files


def test_only_new_images_are_encoded_when_rows_change_or_move(built, encoded):
    chess, maze = built.rows[CHESS_0], built.rows[MAZE]
    built.write(CHESS_0, [edited(chess[0], last_picture=png(500)), *chess[1:]])
    assert encoded(built) == 1
    built.write(MAZE, [*reversed(maze), make_row(50)])
    assert encoded(built) == 2
    built.write(CHESS_0, maze)
    built.write("New/a.parquet", chess)
    assert encoded(built) == 0


def test_an_image_is_encoded_once_across_rows_roles_and_shards(project, encoded):
    shared = [png(700)]
    for number, shard in enumerate((CHESS_0, CHESS_1, MAZE)):
        project.write(shard, [make_row(number, pictures=[*shared, *shared, png(number)])] * 2)
    assert encoded(project) == 4
    first, *others = (item["visual_codes_packed"][:4] for item in open_cache(project.store))
    assert all(first.equal(other) for other in others)


def test_resolution_changes_encode_only_images_whose_pixels_change(built, encoded):
    built.write("Big/a.parquet", [make_row(60, pictures=[png(1, (300, 200)), png(500)])])
    assert encoded(built) == 2
    assert encoded(built, max_long_edge=512) == 0
    assert encoded(built, max_long_edge=256) == 1
    processor = built.own_model() / "preprocessor_config.json"
    edit_json(processor, lambda config: config["size"].update(longest_edge=128 * 128))
    assert encoded(built) == 1


def test_longer_text_encodes_a_row_again_only_if_its_cap_changes(project, encoded):
    row = make_row(60, size=(256, 256))
    project.write(MAZE, [row])
    encoded(project)
    limit = int(open_cache(project.store).lengths.max()) + 5
    project.write(MAZE, [edited(row, answer="A shape," + " and so on" * 4)])
    assert encoded(project, max_sequence_length=limit) == 2


def renormalise(project):
    edit_json(project.model / "preprocessor_config.json", lambda c: c.update(image_std=[0.3] * 3))


@pytest.mark.parametrize(
    ("edit", "settings"),
    [(lambda p: nudge_weight(p.model), {}), (renormalise, {}), (None, {"precision": "float32"})],
)
def test_another_encoder_encodes_everything_and_undoing_it_nothing(
    built, encoded, standin, edit, settings
):
    first, _ = release(built), built.own_model()
    if edit:
        edit(built)
    assert encoded(built, **settings) == 24
    shutil.copytree(standin, built.model, dirs_exist_ok=True)
    assert encoded(built) == 0
    assert release(built) == first


def test_a_removed_shard_leaves_the_manifest_and_can_come_back(built, encoded):
    first = release(built)
    (built.source / CHESS_1).unlink()
    result = built.build()
    assert (result["images_encoded"], result["shards_removed"]) == (0, 1)
    assert set(open_cache(built.store).manifest["shard"]) == {CHESS_0, MAZE}
    built.write(CHESS_1, built.rows[CHESS_1])
    assert encoded(built) == 0
    assert release(built) == first


@pytest.mark.parametrize("victim", [CHESS_0, CHESS_1, MAZE])
@pytest.mark.parametrize("batch", [1, 24])
def test_a_shard_that_changes_during_a_build_is_never_recorded(
    project, original, monkeypatch, victim, batch
):
    encode, calls = UniAREncoder.encode, []

    def rewrite_then_encode(self, pixels, grids):
        calls.append(grids)
        if len(calls) == batch:
            write_shard(project.source / victim, [make_row(seed) for seed in range(40, 45)])
        return encode(self, pixels, grids)

    monkeypatch.setattr(UniAREncoder, "encode", rewrite_then_encode)
    with pytest.raises(ShardError, match="changed") as caught:
        project.build(max_vision_patch_tokens=1)
    assert victim in str(caught.value)
    assert not (project.store / "current").exists()

    project.write(victim, project.rows[victim])
    project.build()
    assert_same_samples(open_cache(project.store), open_cache(original.store))


def random_edit(project, settings, chance):
    shard = chance.choice(sorted(project.rows))
    rows = list(project.rows[shard])
    seed = chance.randrange(12, 20)
    match chance.choice(["add", "drop", "shuffle", "text", "image", "move", "remove", "setting"]):
        case "add":
            rows.append(make_row(seed, size=(100 + seed, 90)))
        case "drop":
            rows = rows[1:]
        case "shuffle":
            chance.shuffle(rows)
        case "text" if rows:
            rows[0] = edited(rows[0], question=f"Now {seed}?")
        case "image" if rows:
            rows[0] = edited(rows[0], last_picture=png(seed, (130, 70)))
        case "move":
            target = f"Other/{seed % 2}.parquet"
            project.write(target, project.rows.get(target, []) + rows[:2])
            rows = rows[2:]
        case "remove" if len(project.rows) > 1:
            (project.source / shard).unlink()
            del project.rows[shard]
            return
        case _:
            settings |= chance.choice(
                [
                    {"max_long_edge": chance.choice([64, 96, 960])},
                    {"max_sequence_length": chance.choice([70, 100, 32768])},
                    {"strip_thought_prefixes": chance.random() < 0.5},
                    {"decode": chance.choice(["plain", "visual"])},
                ]
            )
    project.write(shard, rows)


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_end_where_a_build_from_scratch_does(project, seed):
    # An edit may empty a shard.
    chance, settings = random.Random(seed), {"precision": "float32", "max_reject_fraction": 1}
    for step in range(4):
        for _ in range(3):
            random_edit(project, settings, chance)
        project.build(**settings)
        fresh = project.folder / f"fresh-{step}"
        project.build(**settings, store=fresh)
        assert_same_samples(open_cache(project.store), open_cache(fresh), but=["split"])
