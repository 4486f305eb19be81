import pytest

from mm_assets import open_cache
from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.encoders.uniar.encoder import UniAREncoder
from mm_assets.errors import MMAssetsError, ShardError, SourceError
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.steps import encoded_cache
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.corpus import make_row, png
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE


def test_a_bad_shard_is_named_and_the_others_are_finished_and_kept(project, encoded):
    (project.source / CHESS_1).write_bytes((project.source / CHESS_1).read_bytes()[:-20])
    with pytest.raises(ShardError, match=f"(?s){CHESS_1}.*1 of 3 shards failed"):
        project.build()
    assert not (project.store / "releases").exists()
    project.write(CHESS_1, project.rows[CHESS_1])
    assert encoded(project) == 8


def test_images_that_a_failed_shard_owned_are_encoded_for_the_others(project, monkeypatch):
    shared = make_row(0, reasoning=[png(300)])
    project.write(CHESS_1, [shared, *map(make_row, range(20, 30))])
    project.write(MAZE, [shared])
    check = encoded_cache.checked

    def unreadable_in_one_shard(data, sha256, where):
        if where.startswith(CHESS_1):
            raise ShardError(f"{where} cannot be read.")
        return check(data, sha256, where)

    monkeypatch.setattr(encoded_cache, "checked", unreadable_in_one_shard)
    with Build(project.resolved(), "run") as build:
        finished = dict(build.run_stage("encoded_cache", [CHESS_0, CHESS_1, MAZE]))
    assert (finished.keys(), build.failures.keys()) == ({CHESS_0, MAZE}, {CHESS_1})


def test_shards_with_no_rows_or_no_good_rows_are_fine(project):
    project.write(CHESS_0, [])
    project.write(CHESS_1, [make_row(1, answer=" ")])
    assert project.build()["configs"]["Chess"]["rejected"] == 1
    assert len(list(open_cache(project.store))) == 4
    with pytest.raises(SourceError, match=r"^context_overflow rejects 4 of 5 rows"):
        project.build(max_sequence_length=5)
    assert len(open_cache(project.store)) == 4


@pytest.mark.parametrize(
    "place",
    [
        "mm_assets.pipeline.samples.SampleMaker._render",
        f"{UniAREncoder.__module__}.UniAREncoder.encode",
    ],
)
def test_a_bug_stops_the_build_and_rejects_no_row(project, monkeypatch, place):
    with monkeypatch.context() as patch:
        patch.setattr(place, lambda *arguments, **options: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            project.build()
    assert project.build()["rejected"] == 1


@pytest.mark.parametrize(("crash", "seen"), [(MemoryError, ShardError), (OSError, OSError)])
def test_a_crash_of_the_tokenizer_names_its_row_among_many(tmp_path, monkeypatch, crash, seen):
    encode = Vocabulary.encode

    def failing(self, runs):
        runs = list(runs)
        if any("Question 31?" in run.text for run in runs):
            raise crash
        return encode(self, runs)

    monkeypatch.setattr(Vocabulary, "encode", failing)
    chats = Chats(tmp_path).write("a.jsonl", [said(f"Question {n}?", "No.") for n in range(60)])
    with pytest.raises(seen, match=r"[Aa]t a\.jsonl, row 31\."):
        chats.build()


def test_a_manifest_refuses_shards_built_under_other_settings(project):
    project.build()
    with Build(project.resolved(system_prompt="Draw."), "run") as build:
        assert len(list(build.run_stage("encoded_cache", [MAZE]))) == 1
        with pytest.raises(MMAssetsError, match=rf"2 shards are not built.*{CHESS_0} \(from token"):
            build.run_manifest()


def test_rot_that_no_file_stamp_shows_is_never_copied_into_a_new_partition(project, encoded):
    encoded(project)
    wanted = [item["visual_codes_packed"] for item in open_cache(project.store)]
    memo = Build(project.resolved(), "run").inputs.store.files.memo
    for path in (project.store / "data/encoded_cache").iterdir():
        data = bytearray(path.read_bytes())
        data[2100] ^= 1
        path.write_bytes(data)
        memo.vouch(path, path.stem)
    everything = [row for shard in (CHESS_0, CHESS_1, MAZE) for row in project.rows[shard]]
    for shard in (CHESS_1, MAZE):
        (project.source / shard).unlink()
    project.write(CHESS_0, everything)
    assert encoded(project) == 3
    found = [item["visual_codes_packed"] for item in open_cache(project.store)]
    assert sum(not a.equal(b) for a, b in zip(found, wanted, strict=True)) == 0


def test_a_config_on_a_disk_that_is_not_mounted_does_not_drop_out_unseen(project):
    (project.source / "2.5D Shapes").symlink_to(project.folder / "unmounted")
    with pytest.raises(SourceError, match="Shapes is a link that leads nowhere"):
        project.build()
