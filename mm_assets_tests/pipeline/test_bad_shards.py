import pytest

from mm_assets import open_cache
from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.encoders.uniar.encoder import UniAREncoder
from mm_assets.errors import ShardError, SourceError, StoreError
from mm_assets.lineage.audit import audit
from mm_assets.pipeline import requests
from mm_assets.pipeline.samples import SampleMaker
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.corpus import edited, make_row, png
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE
from mm_assets_tests.kit.stores import flip


def test_a_bad_shard_is_named_and_the_others_are_finished_and_kept(project, encoded):
    (project.source / CHESS_1).write_bytes((project.source / CHESS_1).read_bytes()[:-20])
    with pytest.raises(ShardError, match=f"(?s){CHESS_1}.*1 of 3 shards failed"):
        project.build()
    assert not (project.store / "releases").exists()
    project.write(CHESS_1, project.rows[CHESS_1])
    assert encoded(project) == 8


def test_pictures_that_a_failed_shard_shares_are_encoded_for_the_others(project, monkeypatch):
    shared = edited(make_row(0), last_picture=png(300))
    project.write(CHESS_1, [shared, *map(make_row, range(20, 30))])
    project.write(MAZE, [shared])
    check = requests.media_job

    def unreadable_in_one_shard(row, name, request, place):
        if place.startswith(CHESS_1):
            raise ShardError(f"{place} cannot be read.")
        return check(row, name, request, place)

    monkeypatch.setattr(requests, "media_job", unreadable_in_one_shard)
    with pytest.raises(ShardError, match=f"(?s){CHESS_1}.*1 of 3 shards failed"):
        project.build()
    (project.source / CHESS_1).unlink()
    assert project.build()["images_encoded"] == 0


def test_shards_with_no_rows_or_no_good_rows_are_fine(project):
    project.write(CHESS_0, [])
    project.write(CHESS_1, [make_row(1, answer=" ")])
    assert project.build()["configs"]["Chess"]["rejected"] == 1
    assert len(list(open_cache(project.store))) == 4
    with pytest.raises(SourceError, match=r"^context_overflow rejects 4 of 5 rows"):
        project.build(max_sequence_length=5)
    assert len(open_cache(project.store)) == 4


def test_a_bug_stops_the_build_and_rejects_no_row(project, monkeypatch):
    for owner, step in (SampleMaker, "_render"), (UniAREncoder, "encode"):
        with monkeypatch.context() as patch:
            patch.setattr(owner, step, lambda *arguments, **options: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                project.build()
    assert project.build()["rejected"] == 1


@pytest.mark.parametrize(("crash", "seen"), [(MemoryError, ShardError), (OSError, OSError)])
def test_a_crash_of_the_tokenizer_names_its_row_among_many(tmp_path, monkeypatch, crash, seen):
    marked = Vocabulary.marked

    def failing(self, *run):
        if "Question 31?" in repr(run):
            raise crash
        return marked(self, *run)

    monkeypatch.setattr(Vocabulary, "marked", failing)
    chats = Chats(tmp_path).write("a.jsonl", [said(f"Question {n}?", "No.") for n in range(60)])
    with pytest.raises(seen, match=r"[Aa]t a\.jsonl, row 31\."):
        chats.build()


def test_rot_that_no_file_stamp_shows_is_never_read_and_is_mended_after_an_audit(built):
    wanted = [item["visual_codes_packed"] for item in open_cache(built.store)]
    segment = max(built.store.glob("data/encoded_cache/*"), key=lambda path: path.stat().st_size)
    flip(segment)
    Store(built.store).files.memo.vouch(segment, segment.stem)
    built.build(system_prompt="Draw.")
    with pytest.raises(StoreError, match=segment.name):
        [item["visual_codes_packed"] for item in open_cache(built.store)]
    assert audit(str(built.store), drift=False).faults
    assert built.build(system_prompt="Draw.")["images_encoded"] == 1
    found = [item["visual_codes_packed"] for item in open_cache(built.store)]
    assert all(a.equal(b) for a, b in zip(found, wanted, strict=True))


def test_a_config_on_a_disk_that_is_not_mounted_does_not_drop_out_unseen(project):
    (project.source / "2.5D Shapes").symlink_to(project.folder / "unmounted")
    with pytest.raises(SourceError, match="Shapes is a link that leads nowhere"):
        project.build()
